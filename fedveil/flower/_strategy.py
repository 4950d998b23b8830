"""The server's side: Flower samples the nodes and carries the messages, and fedveil plays the round."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from torch import nn

from fedveil._report.remarks import problems
from fedveil._run.configs import ConfigSource, config_layer
from fedveil.flower._messages import SIMULATION, Order, digest_of, size_of, unpack_upload, vector_of
from fedveil.flower._run import FlowerRun, Given, flower_run
from fedveil_core.config import Config
from fedveil_core.costs import billed_clock
from fedveil_core.errors import FedveilError, InputError
from fedveil_core.models.devices import default_modes
from fedveil_core.storage.text import printable
from fedveil_core.tasks.configured import given_functions
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server import records
from fedveil_server.admission import Drop, Submission
from fedveil_server.backends.base import RoundLost
from fedveil_server.checkpoint import commit, restore
from fedveil_server.records import Record
from fedveil_server.rounds import Traffic

_UNPROTECTED = "the server made every key, and any key holder runs in its process, so this protects nothing"
_LONGEST_REASON = 400

_log = logging.getLogger("flwr")


class Strategy(FedAvg):
    """Flower's `FedAvg`, with fedveil's encryption and rule in place of the average.

    Args:
        kit: The server's kit, which names the rule and gets the run folder. Without one, the strategy makes
            all kits itself for a simulation, in which the nodes need `simulation_mod`.
        config: As for `fedveil.simulate`. It applies on top of a kit's. A simulation must set `clients`.
        model: The app's torch module, for a rule that scores updates on `validation`. It is left unchanged.
        validation: The server's rows, as a torch Dataset or a pair (x, y).
        loss: `loss(model, batch)` gives one number for each row. The default is the cross-entropy.
        collate: `collate(items)` makes a batch of a list of rows.
        out: A simulation's run folder, by default a new one under ./runs.
        options: Those of `FedAvg`.

    Attributes:
        folder: The run folder, once `start` has been called.
    """

    folder: Path
    min_train_nodes: int

    def __init__(
        self,
        kit: str | os.PathLike[str] | None = None,
        *,
        config: ConfigSource = None,
        model: nn.Module | None = None,
        validation: Any = None,
        loss: Callable[[Any, Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        out: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        keys, functions = config_layer(config), given_functions(loss, None, collate)
        if kit is None and not {"clients", "names"} & keys.keys():
            raise InputError('give the server\'s kit, or for a simulation of 5 nodes config={"clients": 5}.')
        if kit is not None and out is not None:
            raise InputError("a kit keeps the run in its own folder `run`. Remove `out`.")
        if (model is None) != (validation is None) or not isinstance(model, nn.Module | None):
            raise InputError(
                "give both `model`, as a torch.nn.Module, and its `validation` rows, or neither."
            )
        if not self.fraction_train:
            raise InputError("fraction_train = 0 leaves nothing to aggregate. Use Flower's own FedAvg.")
        paths = [None if each is None else Path(each) for each in (kit, out)]
        self._given = Given(paths[0], keys, paths[1], model, validation, functions)
        self._running: FlowerRun | None = None
        self._names: dict[int, str] = {}
        self._skipped = 0

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """As Flower's. If the kit holds an unfinished run, the rounds that it has are skipped."""

        def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord | None:
            return evaluate_fn(number, arrays) if evaluate_fn and number >= self._skipped else None

        running = flower_run(self._given, initial_arrays, num_rounds, self._check_sampling)
        with running as run, ExitStack() as self._waiting:
            # Fewer would train, and pay in privacy, for a sum that cannot be opened.
            self.min_train_nodes = max(self.min_train_nodes, run.server.sampler.needed)
            self._running, self.folder = run, run.deployed.folder
            self._state = restore(self.folder, run.server.initial_model)
            self._skipped = self._state.round
            arrays = self._arrays = run.layout.arrays(self._state.model, initial_arrays)
            try:
                return super().start(
                    grid, arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn and evaluate
                )
            finally:
                self._running = None

    @property
    def _run(self) -> FlowerRun:
        if self._running is None:
            raise FedveilError("fedveil.flower.Strategy plays rounds only within its own start().")
        return self._running

    def _check_sampling(self, config: Config) -> None:
        sampled = max(int(config.clients * self.fraction_train), self.min_train_nodes)
        if sampled > config.clients_per_round:
            raise InputError(
                f"Flower would sample {sampled} nodes, and clients = {config.clients} with participation = "
                f"{config.participation:g} allows {config.clients_per_round}.\nLower fraction_train or "
                "min_train_nodes."
            )

    def summary(self) -> None:
        config = self._run.kit.config
        form = "encrypted" if config.encrypted else "NOT encrypted"
        _log.info(
            "\t├──> fedveil: %s on updates that are %s, in %s", config.aggregation.rule, form, self.folder
        )
        if self._run.node_kits:
            _log.warning("fedveil: %s", _UNPROTECTED)
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        run = self._run
        if server_round <= self._skipped:
            return []
        messages = list(super().configure_train(server_round, arrays, config, grid))
        if run.kit.config.participation < 1:
            # Nodes that are on no roster enlarge Flower's sample, and the holders' quotas are for this many.
            del messages[run.kit.config.clients_per_round :]
        self._asked = [message.metadata.dst_node_id for message in messages]
        self._started, self._arrays, state = billed_clock(), arrays, self._state.following()
        state.model = vector_of(arrays, run.layout.keys)
        with default_modes():
            self._begun = begun = run.server.begin_round(state)
        self._ticket = os.urandom(16)
        if begun.announcements is None:
            self._asked, self._sent_bytes = [], 0
            return []
        task = pb.Task(round=state.round, ticket=self._ticket, announcements=begun.announcements)
        network = run.deployed.network
        units = network.running.units(state.model[network.buffer_place])
        content = Order(task, self.arrayrecord_key, run.layout.keys, units).wrap(messages[0].content)
        messages = self._with_content(messages, content)
        begun.context = replace(begun.context, signed=digest_of(messages[0]))
        self._sent_bytes = len(messages) * size_of(content)
        self._waiting.enter_context(run.server.meter.phase("waiting"))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The metrics are the app's own from the admitted nodes, and each client's `weight/NAME`."""
        run, server = self._run, self._run.server
        if server_round <= self._skipped:
            return self._arrays, None
        self._waiting.close()
        submissions, contents, failures = self._read(replies)
        received = Counter({name: each.size for name, each in submissions.items()})
        traffic = received, Counter(nodes=self._sent_bytes)
        with default_modes():
            try:
                self._end_round(submissions, traffic)
            except RoundLost as error:
                # The nodes answer a round once, so it cannot be played again.
                self._begun = server.begin_round(self._state.following())
                self._begun.record["kept"] = f"the round broke off, as {error}"
                records.note_lost(self._begun.record, submissions)
                self._end_round({}, traffic)
            self._state, record = self._begun.state, self._begun.record
            self._note_failures(record, failures)
            record["wall_seconds"] = round(billed_clock() - self._started, 6)
            server.annotate(record, self._state.model)
        commit(self.folder, self._state, record)
        for problem in problems(record):
            _log.warning("fedveil: %s", problem)
        return run.layout.arrays(self._state.model, self._arrays), self._metrics(record, contents)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Under differential privacy there is none, since the nodes would refuse."""
        if server_round <= self._skipped or self._run.kit.config.dp.mechanism != "none":
            return []
        messages = list(super().configure_evaluate(server_round, arrays, config, grid))
        return self._with_content(messages, messages[0].content) if messages else []

    def _with_content(self, messages: list[Message], content: RecordDict) -> list[Message]:
        if kits := self._run.node_kits:
            content[SIMULATION] = ConfigRecord({"kits": kits})
        for message in messages:
            message.content = content
        return messages

    def _read(
        self, replies: Iterable[Message]
    ) -> tuple[dict[str, Submission], dict[str, RecordDict], dict[int, str]]:
        """By client, its upload and its metrics. And by node, why it gave none."""
        submissions, contents = {}, {}
        failures = dict.fromkeys(self._asked, "it sent no reply in time")
        for reply in replies:
            if (node := reply.metadata.src_node_id) not in failures:
                continue
            try:
                if reply.has_error():
                    raise FedveilError(_reason(reply))
                name, submission = unpack_upload(reply.content, self._ticket, self._run.kit.credentials)
                if name in submissions:
                    raise FedveilError(f"another node has answered with the kit of {name}")
            except FedveilError as error:
                failures[node] = str(error)
                continue
            del failures[node]
            self._names[node], submissions[name] = name, submission
            contents[name] = RecordDict(dict(reply.content.metric_records))
        return dict(sorted(submissions.items())), contents, failures

    def _end_round(self, submissions: dict[str, Submission], traffic: Traffic) -> None:
        epsilon = self._begun.state.epsilon
        for name, each in submissions.items():
            if each.upload.HasField("epsilon"):
                epsilon[name] = max(each.upload.epsilon, epsilon.get(name, 0))
        self._run.server.end_round(self._begun, submissions, traffic)

    def _note_failures(self, record: Record, failures: dict[int, str]) -> None:
        """A node's name on the roster is known only once it has signed an upload."""
        entries = record["clients"]
        for node, why in failures.items():
            if (name := self._names.get(node)) and entries[name]["status"] == "not-sampled":
                records.note_drops(record, {name: Drop("form", why)})
            else:
                record["warnings"].append(f"Flower's node {node} was dropped: {why}")
        for entry in entries.values() if len(self._asked) >= len(entries) else ():
            if entry["status"] == "not-sampled":
                entry.update(status="absent", reason="no node gave an upload with its kit")
        record["warnings"] += [_UNPROTECTED] * bool(self._run.node_kits)

    def _metrics(self, record: Record, contents: dict[str, RecordDict]) -> MetricRecord:
        entries, metrics = record["clients"], MetricRecord()
        if admitted := [each for name, each in contents.items() if each and entries[name]["status"] == "ok"]:
            try:
                metrics = self.train_metrics_aggr_fn(admitted, self.weighted_by_key)
            except Exception:
                # One node's odd metrics must not end the run.
                _log.exception("fedveil: the nodes' training metrics could not be aggregated")
        for name, entry in entries.items():
            metrics[f"weight/{name}"] = entry["weight"]
        return metrics


def _reason(reply: Message) -> str:
    text = printable(str(reply.error.reason)[:_LONGEST_REASON])
    refused = reply.error.code == ErrorCode.MOD_FAILED_PRECONDITION
    return text if refused else f"it failed, or its ClientApp lacks fedveil.flower.mod: {text}"
