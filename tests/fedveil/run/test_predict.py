import csv
import shutil

import numpy as np
import pytest
from sklearn.datasets import load_digits
from typer.testing import CliRunner

import fedveil
from fedveil._cli.app import app

QUICK = {
    "clients": 2,
    "rounds": 20,
    "transport": "inprocess",
    "encryption.scheme": "none",
    "aggregation.rule": "fedavg",
    "data.partition": "iid",
    "evaluation.baselines": False,
}
HEADER = ["income", "@ward", "target", "größe"]
WARDS = ["=1+1", "north, upper", "Süd"]
FORMULA = "=A1"


def write(path, rows, **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def predict(*arguments):
    return (
        CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False).stdout.splitlines()
    )


@pytest.fixture(scope="module")
def rows():
    """The label says whether the income is over 50,000."""
    random = np.random.default_rng(0)
    return [
        [round(income), WARDS[number % 3], round(random.normal(), 2), "groß" if income > 50_000 else FORMULA]
        for number, income in enumerate(random.uniform(20_000, 80_000, 400))
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("predict")
    data = {"name": "table", "path": write(folder / "all.csv", [HEADER, *rows[:340]]), "label": "größe"}
    result = fedveil.run(QUICK | {"data": data}, out=folder / "run")
    # These three files are all that a site is sent.
    (folder / "sent").mkdir()
    for name in ("config.toml", "schema.safetensors", "model.safetensors"):
        shutil.copy(result.folder / name, folder / "sent")
    (folder / "all.csv").unlink()
    return folder / "sent"


def test_each_row_gets_its_label_with_or_without_the_label_column(tmp_path, run, rows):
    new = [HEADER, *rows[340:]]
    labels = predict(run, write(tmp_path / "labelled.csv", new))
    assert np.mean(np.array(labels) == [row[-1] for row in new[1:]]) > 0.9
    assert predict(run, write(tmp_path / "bare.csv", [row[2::-1] for row in new], delimiter=";")) == labels
    unknown = [HEADER, *([*row[:-1], ""] for row in new[1:])]
    assert predict(run, write(tmp_path / "unknown.csv", unknown)) == labels


def test_a_single_row_with_an_empty_cell_gets_one_line(tmp_path, run):
    assert predict(run, write(tmp_path / "one.csv", [HEADER[:3], [79_000, "Süd", ""]])) == ["groß"]


def test_counterfactuals_are_in_original_units_and_text_is_never_a_formula(tmp_path, run, rows):
    out = tmp_path / "changes.csv"
    labels = predict(run, write(tmp_path / "new.csv", [HEADER, *rows[340:]]), "--counterfactuals", out)
    with open(out, encoding="utf-8-sig", newline="") as file:
        header, *changed = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert not [cell for row in (header, *changed) for cell in row if str(cell).startswith(("=", "@"))]
    assert len(set(header)) == len(header) == 3 + 3

    plain = [[c.removeprefix("'") if isinstance(c, str) else c for c in row] for row in (header, *changed)]
    again = predict(run, write(tmp_path / "again.csv", [row[3:] for row in plain]))
    assert [row[0] for row in plain[1:]] == labels
    assert [row[2] for row in changed] == [
        label == row[1] for label, row in zip(again, plain[1:], strict=True)
    ]
    incomes = [(row[header.index("income")], row[1] == "groß") for row in changed]
    assert np.mean([(income > 50_000) == large for income, large in incomes]) > 0.7


def test_counterfactuals_never_overwrite_a_file(tmp_path, run, rows):
    table = write(tmp_path / "new.csv", [HEADER, *rows[:5]])
    before = table.read_bytes()
    with pytest.raises(fedveil.InputError, match="not overwritten"):
        predict(run, table, "--counterfactuals", table)
    assert table.read_bytes() == before


def test_an_ambiguous_file_is_read_as_told_and_the_run_cannot_be_changed(tmp_path, run):
    table = write(tmp_path / "new.csv", [HEADER[:3], ["79,000", "Süd", "0"]], delimiter="\t")
    assert predict(run, table, "--set", "data.decimal=point") == ["groß"]
    assert predict(run, table, "--set", "data.decimal=comma") == [FORMULA]
    with pytest.raises(fedveil.InputError, match="takes only"):
        predict(run, table, "--set", "model.hidden=3")


def test_images_are_read_as_columns_of_pixels(tmp_path):
    folder = fedveil.run(QUICK | {"data.name": "digits", "model.name": "mlp"}, out=tmp_path / "run").folder
    digits = load_digits()
    table = write(tmp_path / "new.csv", [[f"pixel{n}" for n in range(64)], *digits.data[:50].astype(int)])
    assert np.mean(np.array(predict(folder, table), int) == digits.target[:50]) > 0.7
    with pytest.raises(fedveil.InputError, match=r"model\.generator = true"):
        predict(folder, table, "--counterfactuals", tmp_path / "changes.csv")


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("config.toml", None, "not a run folder"),
        ("model.safetensors", None, "has not finished.*fedveil resume"),
        ("model.safetensors", "junk", "model.safetensors is damaged"),
        ("schema.safetensors", "junk", "schema.safetensors.*damaged"),
        ("config.toml", "model.hidden = 5", "does not fit the model"),
        ("new.csv", None, "new.csv"),
        ("new.csv", "income,target\n1,2\n", "@ward"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, run, rows, name, content, complaint):
    folder = shutil.copytree(run, tmp_path / "run")
    write(folder / "new.csv", [HEADER, *rows[:5]])
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_text(content)
    with pytest.raises(fedveil.InputError, match=complaint):
        predict(folder, folder / "new.csv")
