"""`fbs` where one site holds nearly all rows of a rare class."""

import numpy as np
import pytest

import fedveil
from fedveil_core.classification.rare import rare_classes
from fedveil_core.classification.residuals import residuals
from fedveil_core.config import build_config
from fedveil_core.data.scenario import load_scenario
from fedveil_core.storage.files import read_records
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
    ("config", "classes"),
    [
        ({"rounds": 20}, 2),
        ({"rounds": 20, "planes.evaluation": "exact"}, 2),
        (FIRST_ORDER, 2),
        (FIRST_ORDER, 3),
    ],
    ids=str,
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


@pytest.mark.parametrize(
    ("evaluation", "numbers"),
    [
        ({"planes.evaluation": "exact", "rounds": 1}, {"keyholder": 4 + 2 * 2, "server": 4 + 2 * 2}),
        ({"planes.evaluation": "first-order"}, {"keyholder": 0, "server": 4 + 2 + 8}),
    ],
    ids=["exact", "first-order"],
)
def test_the_encrypted_run_follows_its_plaintext_twin(tmp_path, shared_keys, evaluation, numbers):
    sites = {}
    for seed, counts in enumerate([[45, 5], [35, 15], [50, 0], [50, 0]]):
        x, y = rows_of(counts, seed)
        np.savez(path := tmp_path / f"{seed}.npz", x=x, y=y)
        sites[f"site-{seed}"] = str(path)
    data = {"name": "arrays", "path": sites.pop("site-0"), "sites": sites, "validation_rows": 50}
    keys = QUICK | {"data": data, "rounds": 2, "transport": "inprocess"} | evaluation
    for scheme in ("none", "ckks"):
        fedveil.run(keys | {"encryption.scheme": scheme}, out=tmp_path / scheme)
    plain, encrypted = (read_records(tmp_path / each / "rounds.jsonl")[-1] for each in ("none", "ckks"))
    assert plain["clients"]["site-1"]["scores"]["correction"] > 1
    for name, entry in encrypted["clients"].items():
        assert entry["scores"] == pytest.approx(plain["clients"][name]["scores"], abs=1e-2)
    last = [each for each in read_records(tmp_path / "ckks/disclosures.jsonl") if "plane" in each["kind"]][-1]
    assert last["numbers"] == numbers


def test_with_a_rare_class_a_shift_of_all_rows_counts_for_nothing_and_separating_it_counts():
    labels = np.array([0] * 38 + [1] * 2)
    logits = np.tile([3.0, 0], (40, 1))
    weights = residuals(logits, labels, np.zeros(2, bool))
    change = np.random.default_rng(0).normal(size=(40, 2))
    odds = change[:, 1] - change[:, 0]
    # Each class weighs as 20 rows, and its residuals are ±½.
    assert (weights * change).sum() == pytest.approx(10 * (odds[38:].mean() - odds[:38].mean()))
    assert weights.sum(axis=0) == pytest.approx(0)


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
