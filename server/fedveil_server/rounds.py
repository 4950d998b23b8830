"""The round loop: one for every rule, transport and encryption scheme."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.costs import CostMeter, billed_clock
from fedveil_core.errors import FedveilError
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server import records
from fedveil_server.admission import Submission, screen
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.base import Backend, RoundLost, RoundSpent
from fedveil_server.checkpoint import Checkpoint, commit, restore
from fedveil_server.cohort import Diverged, OpenableCohort
from fedveil_server.coordinator.sampling import ClientSampler
from fedveil_server.coordinator.service import Coordinator
from fedveil_server.guards.bounds import ImpossibleResult
from fedveil_server.optimizer import Moments, ServerOptimizer
from fedveil_server.progress import logging_progress
from fedveil_server.records import Record
from fedveil_server.round_context import RoundContext
from fedveil_server.rules import Rule

_ATTEMPTS = 3

_log = logging.getLogger(__name__)

Annotate = Callable[[Record, Floats], None]
"""Is given each round's record and the new model before they are committed, and may add to the record."""

Traffic = tuple[Counter[str], Counter[str]]
"""The bytes that a round received from each client, and those that it sent."""


@dataclass
class OpenRound:
    """A round that waits for its uploads. Without `announcements`, the key holders refuse to repeat it."""

    state: Checkpoint
    record: Record
    context: RoundContext
    announcements: list[pb.Announcement] | None


@dataclass(kw_only=True)
class Server:
    """Plays `rounds` rounds, and commits each to `folder`.

    `context_for` is given a round's model and its number. `record_planes` is planes.record,
    and `explain` adds to a round's record why it failed, if it did. Flower has its own loop and transport,
    and calls only `begin_round` and `end_round`.
    """

    rule: Rule
    sampler: ClientSampler
    coordinator: Coordinator
    backend: Backend
    context_for: Callable[[Floats, int], RoundContext]
    initial_model: Floats
    folder: Path
    meter: CostMeter
    annotate: Annotate
    explain: Callable[[Record], None]
    rounds: int
    record_planes: bool
    max_samples: int
    optimizer: ServerOptimizer

    def run(self) -> None:
        """Play the rounds that the folder does not hold yet."""
        try:
            state = restore(self.folder, self.initial_model)
            while state.round < self.rounds:
                state, record = self._play_until_done(state)
                self.annotate(record, state.model)
                commit(self.folder, state, record)
            self.backend.finish()
            self.coordinator.finish()
        finally:
            self.coordinator.close()
            self.backend.close()

    def _play_until_done(self, state: Checkpoint) -> tuple[Checkpoint, Record]:
        seconds = 0.0
        for attempt in range(1, _ATTEMPTS + 1):
            following = state.following()
            asked, present = self._invite(following)
            start = billed_clock()
            try:
                with logging_progress(following.round, self.meter, self.coordinator.arrivals):
                    record = self._play(following, asked, present)
                break
            except RoundLost as error:
                if attempt == _ATTEMPTS:
                    raise
                _log.warning("round %d starts again: %s", following.round, error)
            finally:
                self.coordinator.uploads.clear()
                seconds += billed_clock() - start
        record["wall_seconds"] = round(seconds, 6)
        return following, record

    def _invite(self, state: Checkpoint) -> tuple[list[str], set[str]]:
        """Wait for enough clients; return the round's sample, and the clients that are there."""
        sampler = self.sampler
        queue = sampler.queue(state.round, state.turns)
        present = self.coordinator.gather(queue, sampler.needed, queue[: sampler.per_round])
        if len(present) < sampler.needed:
            raise FedveilError(
                f"round {state.round} cannot start: fewer than {sampler.needed_text} clients are connected, "
                f"after up to network.patience = {self.coordinator.patience:g} s."
            )
        return sampler.sample(queue, present), present

    def _play(self, state: Checkpoint, asked: list[str], present: set[str]) -> Record:
        begun, submissions = self.begin_round(state), {}
        if begun.announcements is None:
            records.note_lost(begun.record, asked)
        else:
            with self.meter.phase("waiting"):
                submissions = self._collect(state, begun.announcements, asked, present, begun.record)
        self.end_round(begun, submissions, self.coordinator.service.take_traffic())
        return begun.record

    def begin_round(self, state: Checkpoint) -> OpenRound:
        """All that comes before the clients are asked. `state` has this round's number."""
        record = records.new_record(state.round, self.sampler.names)
        moments = Moments(state.velocity, state.second_moment)
        context = replace(
            self.context_for(state.model, state.round),
            velocity=state.velocity,
            course=state.course,
            preview=partial(self.optimizer.preview, moments),
        )
        context.validation.buffer_guard.round = state.round
        with self.meter.phase("admission"):
            self.backend.check_model(context)
        try:
            with self.meter.phase("keys"):
                return OpenRound(state, record, context, self.backend.begin(state.round))
        except RoundSpent as reason:
            record["kept"] = str(reason)
            return OpenRound(state, record, context, None)

    def end_round(self, begun: OpenRound, submissions: dict[str, Submission], traffic: Traffic) -> None:
        """Admit and aggregate the `submissions`, into the round's state and record."""
        state, record = begun.state, begun.record
        records.note_declined(record, submissions)
        with self.meter.phase("admission"):
            offered, drops = screen(submissions, state.samples, self.max_samples)
            cohort, failed = self.backend.admit(offered, begun.context)
        records.note_drops(record, drops | failed)
        if cohort is not None:
            with self.meter.phase("aggregation"):
                self._aggregate(state, cohort, record)
        elif not record["kept"]:
            record["kept"] = "no update was admitted"
        self.explain(record)
        state.epsilon = self._reported_epsilon(state)
        for name, epsilon in state.epsilon.items():
            # What a client spent still counts once it has left the roster.
            record["clients"].setdefault(name, records.new_entry("removed"))["epsilon"] = epsilon
        self._note_costs(record, submissions, *traffic)

    def _collect(
        self,
        state: Checkpoint,
        announcements: list[pb.Announcement],
        unasked: list[str],
        present: set[str],
        record: Record,
    ) -> dict[str, Submission]:
        """Hand out work for as long as the round can still get the updates that it needs."""
        sampler, short, entries = self.sampler, self.sampler.needed, record["clients"]
        submissions: dict[str, Submission] = {}
        while unasked and len(present.intersection(unasked)) >= short:
            asked = sampler.ask_next(unasked, present, short, self._reported_epsilon(state))
            unasked = [name for name in unasked if name not in asked]
            submissions |= self.coordinator.collect(
                state.round, state.model, announcements, asked, needed=short - len(unasked)
            )
            for name in asked:
                state.turns[name] = state.turns.get(name, 0) + 1
                if name not in submissions:
                    entries[name].update(status="absent", reason="no complete upload by the deadline")
                elif submissions[name].upload.declined == pb.Upload.BUDGET_SPENT:
                    sampler.spent.add(name)
                elif submissions[name].upload.declined != pb.Upload.OTHER_HOLDERS:
                    sampler.spent.discard(name)
            short = sampler.needed - sum(each.has_update for each in submissions.values())
            if 0 < short <= len(unasked):
                present = self.coordinator.gather(unasked, short, unasked)
        if unasked and not record["kept"]:
            record["kept"] = f"fewer than {sampler.needed_text} clients could give an update"
        return dict(sorted(submissions.items()))

    def _reported_epsilon(self, state: Checkpoint) -> dict[str, float]:
        reported = self.coordinator.reported_epsilon().items()
        return state.epsilon | {name: max(epsilon, state.epsilon.get(name, 0)) for name, epsilon in reported}

    def _aggregate(self, state: Checkpoint, cohort: OpenableCohort, record: Record) -> None:
        self.rule.state = state.rule
        cohort.charge_to(self.meter)
        # Before the sum is opened, so that a failure here does not waste it.
        if self.record_planes and not self.rule.uses_planes:
            try:
                cohort.behaviour()
            except (Diverged, ImpossibleResult) as error:
                record["warnings"].append(f"the planes were not recorded, as {error}")
        outcome = aggregate_cohort(self.rule, cohort, self.sampler.quorum)
        state.rule = self.rule.state
        records.note_outcome(record, cohort, outcome)
        if outcome.step is not None:
            moments = Moments(state.velocity, state.second_moment)
            change, (state.velocity, state.second_moment) = self.optimizer.step(moments, outcome.step)
            state.course = self.rule.course_after(cohort, outcome.step)
            model, warnings = cohort.context.validation.after(state.model, change)
            record["warnings"] += warnings
            # Clients get the model as float32, so that is the model.
            state.model = np.positive(model, out=model, dtype=np.float32, casting="same_kind")

    def _note_costs(
        self, record: Record, submissions: dict[str, Submission], received: Counter[str], sent: Counter[str]
    ) -> None:
        for name, entry in record["clients"].items():
            entry["bytes_up"] = received[name]
        record["bytes"] = {"client->server": received.total(), "server->client": sent.total()}
        record["key_bytes"] = 0
        sizes = [each.size for each in submissions.values() if each.upload.samples and each.has_update]
        record["expansion"] = float(np.median(sizes)) / (4 * self.initial_model.size) if sizes else None
        self.backend.end(record)
        records.note_costs(record, "server", self.meter.take())
