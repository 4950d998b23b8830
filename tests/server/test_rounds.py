import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from fedveil_core.config import build_config
from fedveil_crypto.ckks.scheme import Ckks
from fedveil_crypto.keyholder.service import KeyHolder
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.errors import Code, Refused
from fedveil_server.aggregation import aggregate_cohort
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.rules import Decision
from fedveil_server.rules.classic import FedAvg
from support.harness import Recorder, Trial

CLEAR = {"encryption.scheme": "none"}


def test_fedavg_moves_the_model_by_the_sample_weighted_mean_with_momentum(tmp_path):
    recorder = Recorder()
    trial = Trial(tmp_path, {**CLEAR, "rounds": 2, "training.server_momentum": 0.5}, recorder).run()
    sizes = {name: len(rows) for name, rows in trial.scenario.clients.items()}
    first, second = (
        np.average([recorder.updates[name, number] for name in sizes], axis=0, weights=list(sizes.values()))
        for number in (1, 2)
    )
    assert trial.model == pytest.approx(trial.parties.server.initial_model + 1.5 * first + second, abs=1e-6)


def test_sampling_asks_every_client_equally_often_in_changing_groups(tmp_path):
    trial = Trial(
        tmp_path, {**CLEAR, "clients": 6, "rounds": 8, "participation": 0.5, "planes.record": True}
    ).run()
    asked = [
        frozenset(n for n, e in record["clients"].items() if e["status"] == "ok") for record in trial.records
    ]
    assert {len(group) for group in asked} == {3}
    assert {sum(name in group for group in asked) for name in trial.clients} == {4}
    assert len(set(asked)) > 2
    for record, group in zip(trial.records, asked, strict=True):
        assert {name for name, entry in record["clients"].items() if "error_point" in entry} == group


def test_a_round_with_too_few_updates_for_any_rule_is_skipped_and_logged(tmp_path):
    settings = {**CLEAR, "clients": 3, "aggregation.rule": "trimmed-mean"}
    trial = Trial(tmp_path, settings).silence("client-2").run()
    assert trial.records[0]["kept"] == "trimmed-mean needs 3 updates, and only 2 passed admission"
    assert trial.records[0]["clients"]["client-2"]["status"] == "absent"
    assert (trial.model == trial.parties.server.initial_model).all()


def test_an_aggregate_that_one_client_dominates_is_not_opened(tmp_path, shared_keys, monkeypatch):
    monkeypatch.setattr(FedAvg, "decide", lambda self, cohort: Decision(np.array([1.0, 3, 0, 0])))
    trial = Trial(tmp_path, {}).run()
    assert "effective size of 1.60," in trial.records[0]["kept"]
    assert {entry["kind"] for entry in trial.disclosures} == {"admission"}
    assert (trial.model == trial.parties.server.initial_model).all()


@pytest.mark.parametrize(
    ("counts", "weights"), [([10, 30], [1, 1]), ([10, 12, 10**6], [10, 12, 22 + np.sqrt(480)])]
)
def test_row_counts_alone_never_keep_an_aggregate_shut(tmp_path, shared_keys, counts, weights):
    # (a + b + c)² = 2(a² + b² + c²) gives c = a + b + 2√(ab).
    trial = Trial(tmp_path, {"clients": len(counts)})
    for client, count in zip(trial.clients.values(), counts, strict=True):
        client.samples = count
    found = [entry["weight"] for entry in trial.run().records[0]["clients"].values()]
    assert found == pytest.approx(np.array(weights) / sum(weights), abs=1e-6)


@pytest.mark.parametrize(
    ("rows", "trust", "scales", "expected"),
    [
        ([100, 101, 100], [1, 1, 0], [1, 1, 1], [1 / 2, 1 / 2, 0]),
        ([1000, 100, 500], [1, 1, 0], [1, 1, 1], [1 / 2, 1 / 2, 0]),
        ([100, 100, 100], [1, 0.4, 0], [1, 1, 1], [1 / 2, 1 / 2, 0]),
        ([100, 100, 100], [1, 1, 0], [1, 0.5, 1], [1 / 3, 2 / 3, 0]),
        ([100, 100, 100], [1, 1, 0.5], [1, 1, 1], [0.4, 0.4, 0.2]),
        ([100, 100, 100], [1, 0.1, 0], [1, 1, 1], [0, 0, 0]),
        ([100, 100, 100], [1, 0, 0], [1, 1, 1], [0, 0, 0]),
    ],
)
def test_trusted_clients_are_levelled_to_fill_a_cohort_and_distrusted_ones_are_not(
    rows, trust, scales, expected
):
    class Trusting(FedAvg):
        weighs_by_trust = True

        def decide(self, cohort):
            return Decision(cohort.samples * trust, scales=np.array(scales))

    cohort = PlainCohort(["a", "b", "c"], rows, np.eye(3))
    cohort.require_cohort(2)
    outcome = aggregate_cohort(Trusting(build_config()), cohort)
    assert outcome.weights == pytest.approx(expected)
    assert (outcome.step is None) == (not any(expected))


def test_one_poisoned_site_of_three_does_not_stop_encrypted_shields(tmp_path, shared_keys):
    settings = {
        "clients": 3,
        "aggregation.rule": "fbs",
        "attack.kind": "label-flip",
        "model.generator": False,
    }
    (record,) = Trial(tmp_path, settings).run().records
    assert [entry["weight"] for entry in record["clients"].values()] == pytest.approx([0.5, 0.5, 0])
    assert any("lowered" in warning for warning in record["warnings"])


def test_a_round_is_not_played_again_once_its_aggregate_is_open(tmp_path, shared_keys, monkeypatch):
    def gone(*_):
        raise Refused(Code.UNAVAILABLE, "gone")

    monkeypatch.setattr(KeyHolder, "_end_round", gone)
    trial = Trial(tmp_path, {}).run()
    assert [entry["kind"] for entry in trial.disclosures].count("aggregate") == 1
    assert trial.records[0]["kept"] is None


def test_keys_rotate_on_schedule_and_their_cost_is_logged_when_they_do(tmp_path):
    recorder = Recorder()
    trial = Trial(tmp_path, {"rounds": 3, "encryption.rotate_every": 2}, recorder).run()
    epochs = [reply for _, method, _, reply in recorder.messages if method == "BeginRound"]
    assert epochs[0] == epochs[1] != epochs[2]
    assert [record["key_bytes"] > 0 for record in trial.records] == [True, False, True]
    twin = Trial(tmp_path, {**CLEAR, "rounds": 3}).replay(recorder).run()
    assert trial.model == pytest.approx(twin.model, abs=1e-4)


def test_replaced_keys_are_freed_without_the_garbage_collector(tmp_path, monkeypatch):
    """The collector cannot see how large SEAL's objects are, so it would come far too late."""
    alive, make = weakref.WeakSet(), Ckks.__init__

    def recording(self, *arguments, **keywords):
        make(self, *arguments, **keywords)
        alive.add(self)

    def left_after(rounds):
        settings = {"rounds": rounds, "encryption.rotate_every": 1, "planes.evaluation": "first-order"}
        alive.clear()
        (tmp_path / str(rounds)).mkdir()
        trial = Trial(tmp_path / str(rounds), settings | {"aggregation.rule": "fbs"}).run()
        assert all(record["key_bytes"] for record in trial.records)
        return len(alive)

    monkeypatch.setattr(Ckks, "__init__", recording)
    gc.disable()
    try:
        assert left_after(3) == left_after(1)
    finally:
        gc.enable()


def test_logged_bytes_are_those_really_serialised(tmp_path, shared_keys):
    recorder = Recorder()
    record = Trial(tmp_path, {}, recorder).run().records[0]
    for caller, callee in (("client", "server"), ("server", "keyholder")):
        calls = [call for call in recorder.messages if call[0].role == caller]
        assert record["bytes"][f"{caller}->{callee}"] == sum(len(request) for _, _, request, _ in calls)
        assert record["bytes"][f"{callee}->{caller}"] == sum(len(reply) for *_, reply in calls)
    upload = next(request for _, method, request, _ in recorder.messages if method == "Submit")
    assert record["expansion"] == pytest.approx(len(upload) / (4 * 3104), rel=0.01)
    assert set(record["seconds"]["server"]) == {"keys", "waiting", "admission", "aggregation"}
    assert set(record["cpu_seconds"]["client-1"]) == {"keys", "training", "encryption", "waiting"}


def test_under_dp_an_upload_holds_the_noised_update_a_row_count_and_epsilon_alone(tmp_path):
    recorder = Recorder()
    trial = Trial(
        tmp_path, {**CLEAR, "dp.mechanism": "dp-sgd", "dp.epsilon": 3, "aggregation.rule": "fbs"}, recorder
    ).run()
    sent = {method: request for caller, method, request, _ in recorder.messages if caller.name == "client-1"}
    assert set(sent) == {"NextTask", "Submit"}
    upload = pb.Upload.FromString(sent["Submit"])
    assert {field.name for field, _ in upload.ListFields()} == {"ticket", "samples", "plaintext", "epsilon"}
    assert 0 < upload.epsilon == trial.records[0]["clients"]["client-1"]["epsilon"] <= 3


def test_an_encrypted_round_in_which_everyone_declines_keeps_the_model(tmp_path):
    trial = Trial(tmp_path, {})
    for client in trial.clients.values():
        client.trainer = SimpleNamespace(update=lambda model, _: model * np.nan)
    assert trial.run().records[0]["kept"].startswith("no update was admitted")


@pytest.mark.parametrize("evaluation", ["exact", "first-order"])
@pytest.mark.parametrize("rule", ["fedavg", "fbs"])
def test_a_global_model_that_overflows_is_named_and_has_no_planes(tmp_path, rule, evaluation):
    planes = {"record": True, "evaluation": evaluation}
    trial = Trial(tmp_path, {"encryption.scheme": "none", "aggregation.rule": rule, "planes": planes})
    trial.parties.server.initial_model *= 1e20
    for client in trial.clients.values():
        client.trainer = SimpleNamespace(update=lambda model, _: np.ones_like(model))
    with np.errstate(all="ignore"):
        (record,) = trial.run().records
    assert "validation rows are NaN or infinite" in (
        record["kept"] if rule == "fbs" else record["warnings"][0]
    )
    assert "global" not in record
