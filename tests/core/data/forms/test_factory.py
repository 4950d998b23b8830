import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from fedveil_core.data.lazy import LazyInputs
from fedveil_core.errors import InputError
from support import own_data
from support.own_data import FACTORY, TOKEN_MODEL, Lazy, points, save, scenario_of, tokens


@pytest.fixture
def define(monkeypatch):
    def define(factory):
        monkeypatch.setattr(own_data, "made", factory, raising=False)
        return "support.own_data:made"

    return define


@pytest.mark.parametrize("model", [TOKEN_MODEL, "mlp"])
def test_a_dataset_gives_the_scenario_of_the_same_arrays(tmp_path, model):
    path = save(tmp_path / "a.npz", **tokens(100))
    lazy, whole = (scenario_of(model, name=name, path=path) for name in (FACTORY, "arrays"))
    assert lazy.encoder.fingerprint == whole.encoder.fingerprint
    for name, rows in lazy.clients.items():
        assert isinstance(rows.x, LazyInputs) == (model == TOKEN_MODEL)
        np.testing.assert_array_equal(np.asarray(rows.x), whole.clients[name].x)
        np.testing.assert_array_equal(rows.y, whole.clients[name].y)


def test_a_pair_may_have_text_for_labels(define):
    x, y = points(60).values()
    scenario = scenario_of(name=define(lambda: (torch.tensor(x), y.astype(object))))
    assert scenario.encoder.class_names == ["high", "low"]
    assert ((scenario.test.x[:, 0] < 0) == scenario.test.y).all()


def test_a_factory_that_draws_from_torch_gives_the_same_rows_again(define):
    name = define(lambda: (torch.randn(60, 2), torch.arange(60) % 2))
    assert scenario_of(name=name).encoder.fingerprint == scenario_of(name=name).encoder.fingerprint


def test_a_site_that_numbers_its_classes_differently_is_matched_by_their_names(tmp_path, define):
    def like_an_image_folder(path):
        classes = ["dog"] if path.endswith("dogs") else ["cat", "dog"]
        dataset = Lazy(tokens(20)["x"], np.arange(20) % len(classes))
        dataset.classes = classes
        return dataset

    for name in ("both", "dogs"):
        (tmp_path / name).mkdir()
    sites = {name: tmp_path / name for name in ("both", "dogs")}
    scenario = scenario_of(TOKEN_MODEL, name=define(like_an_image_folder), sites=sites)
    assert scenario.encoder.class_names == ["cat", "dog"]
    assert set(scenario.clients["dogs"].y) == {1}


@pytest.mark.parametrize(
    ("factory", "path", "cause"),
    [
        (lambda: 1 / 0, None, r"(?s)made\(\) failed: ZeroDivisionError.*test_factory.py, line"),
        (lambda: None, None, "must be a torch Dataset or a pair"),
        (lambda: DataLoader(Lazy(**tokens(9))), None, "is a DataLoader"),
        (lambda: (Lazy(**tokens(9)), Lazy(**tokens(9))), None, "several Datasets"),
        (lambda: (torch.full((9, 2), torch.nan), torch.arange(9)), None, r"x\[0\] holds NaN"),
        (lambda: Lazy(np.full((40, 2), np.nan), np.arange(40) % 2), None, r"x\[0\] holds NaN"),
        (lambda path: None, None, "Give it a path"),
        (lambda: None, ".", "name no file"),
    ],
)
def test_a_factory_that_fails_or_returns_something_else_is_named(define, factory, path, cause):
    with pytest.raises(InputError, match=cause):
        scenario_of(name=define(factory), path=path)
