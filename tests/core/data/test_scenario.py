import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from fedveil_core.config import build_config, dump_config, parse_settings, read_toml
from fedveil_core.data.rows import INPUT_LIMIT, Task
from fedveil_core.data.scenario import load_scenario
from fedveil_core.data.sources import load_dataset
from fedveil_core.data.splits import split_rows
from fedveil_core.errors import InputError

PARTITIONS = ["cluster", "dirichlet", "iid"]
ATTACKED = {"clients": 10, "attack": {"kind": "noise", "clients": 2}}


def scenario(*layers, **data):
    return load_scenario(build_config(*layers, {"data": data}))


def split(**data):
    config = build_config({"data": data})
    return split_rows(load_dataset(config.data), config.data, config.seed)


def bag(*parts):
    return sorted((x.tobytes(), y) for rows in parts for x, y in zip(rows.x, rows.y, strict=True))


def test_splits_are_disjoint_complete_and_stratified():
    parts, labels = split(), load_breast_cancer().target
    assert (len(parts.train), len(parts.validation), len(parts.test)) == (367, 88, 114)
    assert sorted([*parts.train, *parts.validation, *parts.test]) == list(range(569))
    for rows in (parts.train, parts.validation, parts.test):
        assert labels[rows].sum() == pytest.approx(len(rows) * 357 / 569, abs=1)


@pytest.mark.parametrize("folds", [2, 5, 7])
def test_every_row_is_tested_in_exactly_one_fold(folds):
    labels, splits = load_breast_cancer().target, [split(fold=at, folds=folds) for at in range(folds)]
    assert sorted(row for parts in splits for row in parts.test) == list(range(569))
    for parts in splits:
        assert sorted([*parts.train, *parts.validation, *parts.test]) == list(range(569))
        assert len(parts.validation) == 88
        assert labels[parts.test].sum() == pytest.approx(357 / folds, abs=1)


def test_the_folds_of_a_capped_set_share_its_rows_and_keep_the_cap():
    plain = split(max_rows=100)
    for at in range(5):
        parts = split(max_rows=100, fold=at)
        assert len(parts.train) == 100
        assert {*parts.train, *parts.validation, *parts.test} <= {
            *plain.train,
            *plain.validation,
            *plain.test,
        }


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"fold": 5}, "count from 0 to 4"),
        ({"folds": 3}, "does nothing alone"),
        ({"fold": 0, "folds": 2, "validation_rows": 300}, "too few for data.folds = 2"),
    ],
)
def test_a_fold_that_cannot_be_is_refused(data, cause):
    with pytest.raises(InputError, match=cause):
        split(**data)


def test_scaling_is_fitted_on_validation_rows_alone():
    raw, parts, found = load_breast_cancer().data, split(), scenario()
    expected = StandardScaler().fit(raw[parts.validation]).transform(raw[parts.train])
    assert found.train.x.dtype == np.float32
    np.testing.assert_allclose(found.train.x, expected.clip(-INPUT_LIMIT, INPUT_LIMIT), atol=1e-5)


def test_components_are_those_of_the_validation_rows():
    raw, parts = load_digits().data, split(name="digits")
    expected = PCA(12, whiten=True, svd_solver="full").fit(raw[parts.validation]).transform(raw[parts.test])
    expected = (expected * np.sqrt(256 / 255)).clip(-INPUT_LIMIT, INPUT_LIMIT)
    np.testing.assert_allclose(abs(scenario(name="digits", components=12).test.x), abs(expected), atol=1e-4)


def test_images_stay_images_except_for_the_quadratic_model():
    assert scenario({"model.name": "groupnorm-cnn"}, name="digits").task == Task((1, 8, 8), 10)
    assert scenario(name="digits", validation_rows=20).task == Task((19,), 10)


@pytest.mark.parametrize("partition", PARTITIONS)
@pytest.mark.parametrize("name", ["breast-cancer", "digits", "synthetic"])
def test_honest_clients_share_the_training_rows_and_attackers_copy_some(name, partition):
    found = scenario(ATTACKED, name=name, partition=partition)
    *honest, first, second = found.clients.values()
    assert bag(*honest) == bag(found.train)
    assert len(first) == len(second) == len(found.train) // 8
    assert set(bag(first)) <= set(bag(found.train)) and bag(first) != bag(second)
    assert list(found.client_tests) == list(found.clients)[:8]
    assert set(bag(*found.client_tests.values())) == set(bag(found.test))


@pytest.mark.parametrize("partition", PARTITIONS)
def test_every_client_has_rows_even_when_they_are_scarce(partition):
    found = scenario({"clients": 90}, partition=partition, alpha=0.01)
    assert min(map(len, found.clients.values())) >= 4
    assert min(map(len, found.client_tests.values())) >= 1
    assert bag(*found.clients.values()) == bag(found.train)


def test_the_seed_decides_the_split_and_the_attack_does_not():
    first = bag(scenario(ATTACKED).clients["client-03"])
    assert first != bag(scenario(ATTACKED, {"seed": 1}).clients["client-03"])
    assert first == bag(scenario({"clients": 8}).clients["client-3"])
    assert first == bag(scenario(ATTACKED, {"attack.kind": "scale"}).clients["client-03"])


def test_a_clients_test_rows_resemble_its_clusters():
    found = scenario(name="digits")
    means = np.array([rows.x.mean(axis=0) for rows in found.clients.values()])
    for at, rows in enumerate(found.client_tests.values()):
        assert np.linalg.norm(means - rows.x.mean(axis=0), axis=1).argmin() == at


def test_dirichlet_skews_training_and_test_rows_alike():
    found = scenario(name="synthetic", partition="dirichlet", alpha=1.0)
    shares = [rows.y.mean() for rows in found.clients.values()]
    assert np.ptp(shares) > 0.4
    np.testing.assert_allclose([rows.y.mean() for rows in found.client_tests.values()], shares, atol=0.06)


def sectors(found, rows):
    x1, x2 = np.array(found.encoder.original_units(rows.x)).T
    return set(np.degrees(np.arctan2(x2, x1)) % 360 // 45)


def test_synthetic_clients_hold_one_sector_each():
    found = scenario(name="synthetic")
    assert [sectors(found, rows) for rows in found.clients.values()] == [{n} for n in range(8)]


def test_validation_rows_miss_the_uncovered_clients_region():
    found = scenario(name="synthetic", uncovered_client=True)
    assert found.uncovered == "client-1" and len(found.validation) == 256
    assert sectors(found, found.validation) == set(range(1, 8))
    assert sectors(found, found.clients["client-1"]) == {0}
    assert len(set(bag(found.train, found.validation, found.test))) == 5000
    np.testing.assert_allclose(found.validation.x.mean(axis=0), 0, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"clients": 200}, "367 training rows are too few for 200"),
        ({"data.validation_rows": 500}, "none is left to train on"),
        ({"data.name": "digits", "data.validation_rows": 5}, "each of the 10 classes"),
        ({"data.uncovered_client": True, "data.partition": "iid"}, 'needs data.partition = "cluster"'),
        ({"data.uncovered_client": True, "clients": 1}, "two honest clients"),
        ({"data.uncovered_client": True, "data.validation_rows": 440, "clients": 2}, "too few rows lie"),
        ({"data.features": "pretrained"}, "needs images"),
        ({"data.path": "mine.csv"}, 'set data.name = "table"'),
        ({"data.name": "table"}, "needs data.path"),
        ({"data.name": "mnist", "data.path": "nowhere"}, "no file or folder .*nowhere"),
        ({"data.encoding": "klingon"}, "must name a text encoding"),
        ({"data.ignore": [1]}, "list of column names"),
    ],
)
def test_an_impossible_setting_names_its_cause(settings, cause):
    with pytest.raises(InputError, match=cause):
        scenario(settings)


@pytest.mark.parametrize("typed", ['["id", "name"]', "[id, name]", "id,name"])
def test_column_lists_survive_the_shell_and_the_saved_config(typed, tmp_path):
    (tmp_path / "c.toml").write_text(dump_config(build_config(parse_settings([f"data.ignore={typed}"]))))
    assert build_config(read_toml(tmp_path / "c.toml")).data.ignore == ("id", "name")


@pytest.mark.parametrize(
    ("name", "file", "rows", "accuracy"),
    [
        ("diabetes", "diabetes_binary_5050split_health_indicators_BRFSS2015.csv.gz", 70_692, 0.73),
        ("mnist", "mnist", 10_000, 0.88),
    ],
)
def test_real_data_can_be_learnt(real_data, name, file, rows, accuracy):
    found = scenario(name=name, path=real_data(file))
    assert len(found.train) + len(found.validation) + len(found.test) == rows
    model = LogisticRegression(max_iter=300).fit(found.train.x, found.train.y)
    assert model.score(found.test.x, found.test.y) > accuracy

    capped = scenario(name=name, path=real_data(file), max_rows=1000)
    assert (len(capped.train), len(capped.test)) == (1000, 2000)
