import io
import pickle
import zipfile

import numpy as np
import pytest

from fedveil_core.data.forms.arrays import read_arrays
from fedveil_core.errors import InputError
from support.own_data import TOKEN_MODEL, points, save, scenario_of, tokens

X = np.arange(12.0).reshape(6, 2)
Y = np.arange(6) % 2


def test_built_in_models_get_columns_standardised_by_the_validation_rows(tmp_path):
    scenario = scenario_of(name="arrays", path=save(tmp_path / "a.npz", **points(200)))
    x = scenario.validation.x
    assert x.dtype == np.float32
    np.testing.assert_allclose([x.mean(axis=0), x.std(axis=0)], [[0, 0], [1, 1]], atol=0.03)
    assert scenario.encoder.class_names == ["high", "low"]
    assert ((scenario.test.x[:, 0] < 0) == scenario.test.y).all()


@pytest.mark.parametrize("partition", ["cluster", "iid"])
def test_a_users_model_gets_every_row_once_and_as_given(tmp_path, partition):
    given = tokens(100) | {"x": tokens(100)["x"].astype(np.int32)}
    path = save(tmp_path / "a.npz", **given)
    scenario = scenario_of(TOKEN_MODEL, name="arrays", path=path, partition=partition)
    parts = [scenario.validation, scenario.test, *scenario.clients.values()]
    assert {part.x.dtype.name for part in parts} == {scenario.task.dtype} == {"int32"}
    rows = [row for part in parts for row in np.column_stack([part.x, part.y]).tolist()]
    assert sorted(rows) == sorted(np.column_stack(list(given.values())).tolist())


@pytest.mark.parametrize(
    ("shape", "dtype", "model", "expected"),
    [
        ((6, 5, 3), "uint8", "relu-cnn", (3, 6, 5)),
        ((3, 6, 5), "float16", "relu-cnn", (3, 6, 5)),
        ((6, 5), "float64", "relu-cnn", (1, 6, 5)),
        ((6, 5), "float64", "mlp", (30,)),
        ((), "bool", "quadratic", (1,)),
    ],
)
def test_built_in_models_take_arrays_of_any_shape(tmp_path, shape, dtype, model, expected):
    x = np.random.default_rng(0).integers(2, size=(60, *shape)).astype(dtype)
    scenario = scenario_of(model, name="arrays", path=save(tmp_path / "a.npz", x=x, y=np.arange(60) % 2))
    assert scenario.task.input_shape == scenario.test.x.shape[1:] == expected


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (np.array([10, -1, 2]), ["-1", "2", "10"]),
        (np.array([[10.0], [-1.0], [2.0]]), ["-1", "2", "10"]),
        (np.array(["ö ", "A", "a"]), ["A", "a", "ö"]),
        (np.array(["ö".encode(), b"A", b"a"]), ["A", "a", "ö"]),
    ],
)
def test_labels_are_any_whole_numbers_or_text(tmp_path, y, names):
    dataset = read_arrays(save(tmp_path / "a.npz", x=X[:3], y=y))
    assert (dataset.class_names, dataset.labels.tolist()) == (names, [2, 0, 1])


def test_the_way_in_which_arrays_were_saved_changes_nothing(tmp_path):
    with open(tmp_path / "DATA.bin", "wb") as file:
        np.savez_compressed(file, X=np.asfortranarray(X).astype(">f8"), y=Y.astype(bool), ids=np.array([{}]))
    dataset = read_arrays(tmp_path / "DATA.bin")
    assert dataset.values.dtype == np.float64
    assert (dataset.values.tolist(), dataset.labels.tolist()) == (X.tolist(), Y.tolist())
    assert '"ids"' in dataset.notes[0]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x_train": X, "y_train": Y}, 'no array x. It has "x_train", "y_train"'),
        ({"x": X}, "no array y"),
        ({"x": X, "y": Y[:5]}, r"6 rows, and y has shape \(5,\)"),
        ({"x": X, "y": np.eye(2)[Y]}, r"y.argmax\(1\)"),
        ({"x": X, "y": Y / 2}, r"y\[1\] is 0.5"),
        ({"x": X, "y": np.where(Y, np.nan, 1)}, r"y\[1\] is nan"),
        ({"x": X, "y": np.array(["a", "b", " "] * 2)}, r"y\[2\] is empty"),
        ({"x": X, "y": Y * 0}, "2 to 1,000 classes, and holds 1"),
        ({"x": np.zeros(1001), "y": np.arange(1001)}, "1,001 classes"),
        ({"x": np.where(X == 7, np.nan, X), "y": Y}, r"x\[3\] holds NaN"),
        ({"x": np.where(X == 8, -np.inf, X).astype("f2"), "y": Y}, r"x\[4\] holds NaN"),
        ({"x": X * 1e300, "y": Y}, "too large"),
        ({"x": X.astype(str), "y": Y}, "real numbers"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": X, "y": Y.astype(object)}, r"Python objects.*y.astype\(str\)"),
    ],
)
def test_arrays_that_cannot_be_trained_on_are_refused_with_the_cause(tmp_path, monkeypatch, arrays, cause):
    path = save(tmp_path / "a.npz", **arrays)
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(InputError, match=cause):
        scenario_of(name="arrays", path=path)


@pytest.mark.parametrize("shape", [(1000, 10**9), (5_000_001, 1)])
def test_an_array_past_the_limits_is_refused_from_its_header_alone(tmp_path, shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match="limits are 5,000,000 rows and 1,024 MiB"):
        read_arrays(tmp_path / "a.npz")


def test_a_damaged_file_is_refused_or_read_rightly_wherever_the_damage_is(tmp_path):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, x=X, y=Y)
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), 3):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x0C]) + whole[at + 1 :]):
            path.write_bytes(content)
            try:
                assert read_arrays(path).values.tolist() == X.tolist()
            except InputError:
                refused += 1
    assert refused > len(whole) / 3


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"name": "arrays"}, "needs data.path"),
        ({"name": "arrays", "path": "a.npz", "label": "y"}, "data.label has no meaning"),
        ({"name": "arrays", "path": "a.npz", "features": "given"}, 'float64.*"mlp" takes float32'),
        ({"name": "digits", "features": "given"}, "is for arrays, images and factories"),
    ],
)
def test_keys_that_do_not_fit_are_refused(tmp_path, monkeypatch, data, cause):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a.npz", **points(50))
    with pytest.raises(InputError, match=cause):
        scenario_of(**data)
