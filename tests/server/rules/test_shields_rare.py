"""`fbs` where one site holds nearly all rows of a rare class."""

import numpy as np
import pytest

import fedveil
from fedveil_core.config import build_config
from fedveil_core.data.scenario import load_scenario
from fedveil_core.storage.files import read_records
from fedveil_server.rules.shields_rare import is_neglected, rare_classes, separation_weights
from support.rare_class import QUICK, linear_model, rows_of

FIRST_ORDER = {"planes.evaluation": "first-order", "training.class_weights": "balanced"}


def federate(folder, config, classes=2, attackers=0):
    """Six honest sites. The first holds the last class, and attackers hold rows of every class."""

    def table(common, rare, seed):
        return rows_of([common // (classes - 1)] * (classes - 1) + [rare], seed)

    sites = [table(140, 60, 0), *(table(200, 0, seed) for seed in range(1, 6))]
    sites += [table(190, 10, 10 + seed) for seed in range(attackers)]
    keys = QUICK | {"rounds": 12, "attack.clients": attackers} | config
    held_out = table(190, 10, 20), table(950, 200, 21)
    summary = fedveil.simulate(linear_model(classes), sites, *held_out, config=keys, out=folder).summary
    entries = [list(record["clients"].values()) for record in read_records(folder / "rounds.jsonl")]
    weights = np.array([[entry["weight"] for entry in each] for each in entries])
    return summary["metrics"]["recall"][str(classes - 1)], weights, entries


@pytest.mark.parametrize(
    ("config", "classes"), [({"rounds": 20}, 2), (FIRST_ORDER, 2), (FIRST_ORDER, 3)], ids=str
)
def test_the_site_keeps_its_weight_and_the_class_is_found_as_under_fedavg(tmp_path, config, classes):
    averaged, _, _ = federate(tmp_path / "fedavg", config | {"aggregation.rule": "fedavg"}, classes)
    shielded, weights, _ = federate(tmp_path / "fbs", config, classes)
    assert averaged > 0.2 and shielded > averaged - 0.05
    assert weights.mean(axis=0) == pytest.approx(1 / 6, rel=0.1)


@pytest.mark.parametrize("attack", ["label-flip", "scale", "inverted-gradient", "ipm"])
def test_attackers_stay_out_while_the_site_stays_in(tmp_path, attack):
    _, weights, _ = federate(tmp_path, FIRST_ORDER | {"attack.kind": attack, "rounds": 8}, attackers=2)
    assert weights[:, 6:].sum(axis=1).mean() < 0.03
    assert weights[:, 0].mean() > 0.9 / 6


def test_the_encrypted_run_follows_its_plaintext_twin(tmp_path):
    config = FIRST_ORDER | {"rounds": 2}
    _, _, plain = federate(tmp_path / "plain", config)
    _, _, encrypted = federate(tmp_path / "ckks", config | {"encryption.scheme": "ckks"})
    assert plain[-1][0]["scores"]["teaching"] > 0
    for twin, entry in zip(plain[-1], encrypted[-1], strict=True):
        assert entry["scores"] == pytest.approx(twin["scores"], abs=1e-2)
    # Two plane coordinates, two readouts with a sketch each, and the last step.
    last = [each for each in read_records(tmp_path / "ckks/disclosures.jsonl") if "plane" in each["kind"]][-1]
    assert last["numbers"] == {"keyholder": 2 + 2 + 2 * 8 + 1, "server": 2 + 2 + 2 + 1}


def test_separation_is_a_difference_of_means_that_ignores_a_shift_of_all_rows():
    labels = np.array([0] * 38 + [1] * 2)
    weights, change = separation_weights(labels, 2), np.random.default_rng(0).normal(size=(40, 2))
    odds = change[:, 1] - change[:, 0]
    assert (weights * change).sum() == pytest.approx(odds[38:].mean() - odds[:38].mean())
    assert weights.sum(axis=0) == pytest.approx(0)


def test_a_model_that_favours_the_rare_class_does_not_neglect_it():
    labels = np.array([0] * 38 + [1] * 2)
    assert is_neglected(np.tile([1.0, 0], (40, 1)), labels)
    assert not is_neglected(np.tile([0, 1.0], (40, 1)), labels)


@pytest.mark.parametrize("name", ["breast-cancer", "digits", "synthetic"])
@pytest.mark.parametrize("rows", [None, 10, 25])
def test_no_class_of_a_built_in_data_set_is_rare(name, rows):
    scenario = load_scenario(build_config({"data.name": name, "data.validation_rows": rows}))
    assert not len(rare_classes(scenario.validation.y))


@pytest.mark.parametrize(("classes", "rows"), [(2, 20), (10, 50), (10, 135), (100, 256), (100, 2000)])
def test_no_class_is_rare_in_rows_drawn_from_even_classes(classes, rows):
    draws = np.random.default_rng(0).integers(classes, size=(200, rows))
    assert not any(len(rare_classes(labels)) for labels in draws)


@pytest.mark.parametrize(("counts", "rare"), [([38, 2], [1]), ([76, 24], [1]), ([75, 25], []), ([9, 0], [])])
def test_a_class_is_rare_under_half_of_an_even_share(counts, rare):
    assert rare_classes(np.repeat([0, 1], counts)).tolist() == rare
