"""Classes and columns are matched by name, and arrays of odd types are taken or refused."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

import fedveil
from fedveil._run.run_folder import stored_schema
from fedveil_core.config.data import DataConfig
from fedveil_core.data.new_rows import read_site, read_unlabelled
from support.own_models import CLIENTS, FULL_BATCH, PLAIN, VALIDATION, assert_same, blobs, mlp, simulate

NAMES, COLUMNS = ["ash", "elm", "oak"], list("uvwxyz")


class Trees(Dataset):
    """It numbers the classes in the order of `own`, and has only their rows."""

    def __init__(self, rows, own=NAMES, attribute="classes"):
        self.items = [(x, own.index(NAMES[y])) for x, y in zip(*rows, strict=True) if NAMES[y] in own]
        setattr(self, attribute, own if attribute == "classes" else {name: own.index(name) for name in own})

    def __len__(self):
        return len(self.items)

    def __getitem__(self, at):
        return self.items[at]


def only(rows, *labels):
    return tuple(part[torch.isin(rows[1], torch.tensor(labels))] for part in rows)


def trained(clients, validation=VALIDATION, test=None):
    return simulate(mlp(), FULL_BATCH, clients, validation, test)


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: Trees(rows, ["oak", "elm"]),
        lambda rows: Trees(rows, ["elm", "oak"], "class_to_idx"),
        lambda rows: Subset(Trees(rows, ["elm", "oak"]), range(19, -1, -1)),
        lambda rows: Subset(ConcatDataset([Trees(rows, ["oak"]), Trees(rows, ["elm"])]), range(20)),
    ],
)
def test_classes_are_matched_by_name(make):
    found = trained([make(CLIENTS[0])], Trees(VALIDATION), make(CLIENTS[0]))
    expected = trained([only(CLIENTS[0], 1, 2)], test=only(CLIENTS[0], 1, 2))
    assert_same(found.model, expected.model)
    assert found.summary["test_accuracy"] == expected.summary["test_accuracy"]


def test_without_a_complete_list_the_classes_are_sorted():
    found = trained([Trees(CLIENTS[0], ["oak", "ash"])], Trees(VALIDATION, ["oak", "elm"]))
    assert_same(found.model, trained([only(CLIENTS[0], 0, 2)]).model)


def test_bare_labels_beside_too_few_names_are_refused():
    with pytest.raises(fedveil.InputError, match=r'validation has the label 2.*classes "0: elm", "1: oak"'):
        trained([Trees(CLIENTS[0], ["elm", "oak"])])


def frame(rows, order=COLUMNS):
    # The categories' own order must not count.
    labels = pd.Series(pd.Categorical(rows[1].numpy(), [2, 0, 1] if order != COLUMNS else [0, 1, 2]))
    return pd.DataFrame(rows[0].numpy(), columns=COLUMNS)[order], labels


def test_columns_are_matched_by_name():
    x, y = frame(CLIENTS[1], COLUMNS[::-1])
    clients = [frame(CLIENTS[0], list("wuvxyz")), [(x.iloc[at], y[at]) for at in range(len(x))]]
    found = trained(clients, frame(VALIDATION), frame(CLIENTS[2], COLUMNS[::-1]))
    expected = trained(CLIENTS[:2], test=CLIENTS[2])
    assert_same(found.model, expected.model)
    assert found.summary["test_accuracy"] == expected.summary["test_accuracy"]


def test_a_column_of_another_name_is_refused():
    x, y = frame(CLIENTS[0])
    with pytest.raises(fedveil.InputError, match=r'validation has columns that clients\[0\] lacks: "z"'):
        trained([(x.rename(columns={"z": "Z"}), y)], frame(VALIDATION))


def site(path):
    return frame(blobs(90), COLUMNS[::-1] if path.endswith("reversed") else COLUMNS)


def test_the_frames_of_a_factory_are_matched_between_sites(tmp_path):
    def run(second):
        for name in ("first", second):
            (tmp_path / name).touch()
        data = {"name": f"{__name__}:site", "sites": {"a": "first", "b": second}}
        return fedveil.run(PLAIN | {"data": data, "transport": "inprocess", "evaluation.baselines": False})

    found = run("reversed")
    assert_same(found.model, run("second").model)
    # As a deployed site and `fedveil predict` read them.
    schema, name = stored_schema(found.folder), f"{__name__}:site"
    expected = read_site(schema, DataConfig(name=name, path="first")).x
    np.testing.assert_array_equal(read_site(schema, DataConfig(name=name, path="reversed")).x, expected)
    np.testing.assert_array_equal(read_unlabelled(schema, name, tmp_path / "reversed").x, expected)


@pytest.mark.parametrize(("odd", "usual"), [(np.longdouble, np.float64), (">f4", np.float32)])
def test_an_array_type_that_torch_lacks_is_converted(odd, usual):
    def run(kind):
        rows = CLIENTS[0][0].numpy().astype(kind), CLIENTS[0][1].numpy().astype(kind)
        return simulate(mlp().to(getattr(torch, usual.__name__)), None, [rows], rows, None).model

    assert_same(run(odd), run(usual), 0)


@pytest.mark.parametrize("x", [torch.zeros(30, 6, device="meta"), np.ma.masked_less(np.eye(30, 6), 1)])
def test_inputs_without_values_are_refused(x):
    with pytest.raises(fedveil.InputError, match=r"x of clients\[0\]"):
        trained([(x, CLIENTS[0][1])])


@pytest.mark.parametrize("name", ["quadratic", "relu-cnn"])
def test_the_default_dtype_does_not_change_a_built_in_model(name):
    config = PLAIN | {"model": {"name": name, "generator": True}, "data.name": "digits", "clients": 2}
    config |= {"transport": "inprocess", "evaluation.baselines": False, "training.steps": 1}
    expected = fedveil.run(config).model
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(fedveil.run(config).model, expected, 0)
    finally:
        torch.set_default_dtype(torch.float32)
