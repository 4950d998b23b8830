import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer
from torch.utils.flop_counter import FlopCounterMode

from fedveil._run.flops import count_flops
from fedveil._run.runner import experiment
from fedveil_bench.networks import initial_network
from fedveil_core.config import build_config
from fedveil_core.data.rows import Task
from fedveil_core.data.scenario import load_scenario
from fedveil_core.storage.files import read_records

QUICK = {"transport": "inprocess", "encryption.scheme": "none", "evaluation.baselines": False, "rounds": 5}


def test_flops_worked_by_hand():
    # Multiply-adds by layer: the predictor is 3 -> 4 -> 2, and the generator (3 + 2) -> 4 -> 3.
    first, second, generator_first, generator_second = 12, 8, 20, 12
    # A layer is multiplied once forwards, once for its weights' gradient, and once for its input's.
    predictor = 2 * first + 3 * second
    generator = 2 * generator_first + 3 * generator_second + 2 * (first + second)
    assert count_flops(initial_network(build_config({"model.hidden": 4}), Task((3,), 2))) == {
        "training": 2 * (predictor + generator),
        "training_without_generator": 2 * predictor,
        "inference": 2 * (first + second + generator_first + generator_second),
        "inference_without_generator": 2 * (first + second),
    }


def test_a_convolutional_models_flops_are_torchs_own_count():
    network = initial_network(build_config({"model.name": "groupnorm-cnn"}), Task((3, 16, 16), 10))
    with FlopCounterMode(display=False) as counter:
        network.predictor(torch.zeros(1, 3, 16, 16)).sum().backward()
    assert count_flops(network)["training"] == counter.get_total_flops()


def test_examples_start_from_test_rows_in_their_original_units(tmp_path):
    config, source = build_config(QUICK), load_breast_cancer()
    examples = experiment(config, tmp_path)["counterfactual_examples"]
    scenario, names = load_scenario(config), list(source.feature_names)
    encoded = scenario.encoder.encode(source.data)
    assert len(examples) == 5
    for example, row in zip(examples, scenario.test.x, strict=False):
        [at] = np.flatnonzero((encoded == row).all(axis=1))
        assert example["from"] == source.target_names[source.target[at]] != example["to"]
        assert example["changes"]
        for change in example["changes"]:
            column = names.index(change["column"])
            assert change["after"] != change["before"]
            if abs(row[column]) < 3:
                assert change["before"] == pytest.approx(source.data[at, column], rel=1e-4)


def test_a_users_table_gives_no_examples(tmp_path):
    lines = [f"{row}.5,{'ab'[row > 50]}" for row in range(100)]
    (tmp_path / "rows.csv").write_text("\n".join(["u,y", *lines]))
    data = {"name": "table", "path": tmp_path / "rows.csv", "label": "y"}
    summary = experiment(build_config(QUICK, {"data": data}), tmp_path / "run")
    assert summary["counterfactuals"] and summary["counterfactual_examples"] is None


def test_scores_are_the_logged_ones_by_kind_of_client(tmp_path):
    settings = {
        "clients": 4,
        "aggregation.rule": "fbs-paper",
        "attack.kind": "noise",
        "data.uncovered_client": True,
    }
    scores = experiment(build_config(QUICK, settings), tmp_path)["scores"]
    logged = [
        [c["scores"]["shield"] for c in r["clients"].values()]
        for r in read_records(tmp_path / "rounds.jsonl")
    ]
    uncovered, *honest, attacker = np.mean(logged, axis=0)
    expected = {
        "honest": np.mean(honest),
        "lowest_honest": min(honest),
        "attackers": attacker,
        "uncovered": uncovered,
    }
    assert scores == pytest.approx(expected)
