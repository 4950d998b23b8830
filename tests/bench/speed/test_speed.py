import numpy as np
import pytest

import fedveil
from fedveil._run.configs import PRESETS
from fedveil._run.runner import experiment
from fedveil_bench.speed import (
    cost_model,
    encrypted_aggregation,
    encrypted_eval,
    keyholders,
    large_model,
    overhead,
    own_loop,
    run_benchmark,
    scale,
)
from fedveil_bench.speed.measuring import checked_error
from fedveil_core.config import read_toml
from fedveil_core.errors import FedveilError, InputError
from support.harness import shared_decryptor


def test_every_packing_gives_the_plaintext_logits_and_the_ratios_take_the_best(monkeypatch):
    monkeypatch.setattr(encrypted_eval, "Decryptor", shared_decryptor)
    # The rows spill into a second tile, and no size is a multiple of a group.
    result = encrypted_eval.measure(rows=130, inputs=5, hidden=20, classes=3, turns=1)
    ours, peers = result["fedveil"], [result[f"tenseal_by_{group}"] for group in (2, 4, 8, 16)]
    assert max(way["error"] for way in (ours, *peers)) < 3e-5
    assert result["ratio"] == min(peer["seconds"] for peer in peers) / ours["seconds"]
    assert result["upload_ratio"] == min(peer["upload_bytes"] for peer in peers) / ours["upload_bytes"]


@pytest.mark.parametrize("found", [0.1, np.nan])
def test_a_wrong_answer_fails_the_benchmark(found):
    with pytest.raises(FedveilError, match="the peer is off by"):
        checked_error("the peer", np.array([found]), np.zeros(1), 1e-3)


def test_an_unknown_benchmark_suggests_the_nearest():
    with pytest.raises(InputError, match='Did you mean "encrypted-eval"'):
        run_benchmark("encrypted_eval", experiment)


def test_simulate_and_the_loop_by_hand_train_the_same_model():
    result = own_loop.measure(fedveil.simulate, clients=2, rows=40, rounds=1, turns=1)
    assert result["fedveil"]["error"] < 1e-5
    assert result["ratio"] == result["by_hand"]["seconds"] / result["fedveil"]["seconds"]


def test_the_sum_is_right_on_every_side():
    result = encrypted_aggregation.measure_sum(clients=2, parameters=9000, turns=1)
    assert max(result[side]["error"] for side in ("fedveil", "tenseal", "tenseal_narrow_masks")) < 1e-4
    smallest = result["tenseal_narrow_masks"]["upload_bytes"]
    assert result["upload_ratio"] == smallest / result["fedveil"]["upload_bytes"]


def test_bulyan_is_right_and_needs_no_rotation():
    result = encrypted_aggregation.measure_bulyan(clients=3, parameters=5000, turns=1)
    ours, peers = result["fedveil"], [result["tenseal"], result["tenseal_narrow_masks"]]
    assert max(ours["error"], *(side["distance_error"] for side in (ours, *peers))) < 1e-4
    assert result["ratio"] == min(peer["seconds"] for peer in peers) / ours["distance_seconds"]
    assert "rotate_vector" not in ours["operations"]
    assert ours["operations"]["relinearize"]["count"] == 3


def test_our_sliced_wasserstein_distances_are_those_of_pot():
    assert scale._planes(5)["error"] < 1e-6


def test_the_scale_benchmark_refuses_a_run_with_a_missing_client():
    def lossy(config, folder):
        experiment(config, folder)
        log = folder / "rounds.jsonl"
        log.write_text(log.read_text().replace('"ok"', '"absent"', 1))

    with pytest.raises(FedveilError, match="a client was missing"):
        scale._run(lossy, clients=3, encryption={"scheme": "none"})


def test_the_cost_model_counts_the_operations_that_a_round_makes():
    planned = cost_model.Round("bulyan", 7, 9000)
    work, made = planned.work(), planned.run()["operations"]
    distances, statistic = work["distances"], work["statistic"]
    assert made["multiply"]["count"] == distances["product"] + distances["load"]
    assert made["encrypt"]["count"] == distances["pair"] + statistic["output"]
    # Each pick multiplies a real and an imaginary part, and so do the base and the remainder of each chunk.
    assert made["multiply_plain"]["count"] == 2 * (statistic["pick"] + 2 * planned.ciphertexts)


def test_the_cost_model_recovers_known_unit_costs():
    def seconds(planned):
        work = planned.work()
        apart = work.get("distances", {"load": 0, "product": 0, "pair": 0})
        return {
            "upload_seconds": 8 * work["upload"]["ciphertext"],
            "admission_seconds": 7 * work["admission"]["ciphertext"] + 30 * planned.clients,
            "distance_seconds": 3 * apart["load"] + apart["product"] / 2 + 9 * apart["pair"],
            "opening_seconds": sum(work.get("sum", work.get("statistic")).values()),
        }

    costs = cost_model.fit({planned: seconds(planned) for planned in cost_model._FITTED})
    assert costs["distances"] == pytest.approx({"load": 3, "product": 0.5, "pair": 9})
    large = cost_model.Round("bulyan", 1000, 10**7)
    assert cost_model.predict(large, costs) == pytest.approx(sum(seconds(large).values()))


def test_the_overhead_is_that_of_checked_rounds_beside_the_first_releases_three_probes(shared_keys):
    small = {"clients": 2, "rounds": 1, "encryption.min_cohort": 1, "model": {"name": "mlp", "hidden": 120}}
    result = overhead.against_encrypted_average(experiment, turns=1, **small)
    ours, theirs, average = (result[side] for side in ("fbs", "first_release_fedavg", "fedavg"))
    assert result["fbs_over_first_release_fedavg"] == ours["seconds"] / theirs["seconds"]
    assert result["fbs_over_without_agreement"] == ours["seconds"] / result["without_agreement"]["seconds"]
    assert ours["error"] < 1e-2 and "planes" in ours["phase_seconds"].keys() - theirs["phase_seconds"].keys()
    # A probe takes a quarter of a megabyte.
    assert average["megabytes"] - theirs["megabytes"] == pytest.approx(2 * 0.25, abs=0.03)


def test_the_large_model_benchmark_checks_its_round_against_the_twin(shared_keys):
    small = {"clients": 3, "transport": "inprocess", "encryption.workers": 0, "model.name": "relu-cnn"}
    result = large_model.measure(experiment, **small)
    assert result["parameters"] == 24_170 and result["step_norm"] > 0.01
    assert max(result["error"].values()) < 1e-2


@pytest.mark.usefixtures("short_proofs")
def test_verifying_holders_give_the_default_holders_model_and_their_costs_are_set_against_its(shared_keys):
    small = {"clients": 2, "rounds": 2, "aggregation.rule": "fedavg"}
    result = keyholders.compare(experiment, small, counts=[1])
    default, verifying = result["default"], result["verifying_1"]
    assert 0 < verifying["error"] < 1e-4
    assert verifying["cpu_over_default"] == verifying["seconds"] / default["seconds"]
    assert verifying["traffic_over_default"] == verifying["megabytes"] / default["megabytes"]
    assert 0 < verifying["key_megabytes"] < verifying["megabytes"]


def test_the_key_holders_are_timed_on_the_cnn_preset():
    assert read_toml(PRESETS / "cnn.toml") | {"rounds": 10} == keyholders.CNN
