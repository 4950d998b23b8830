"""Reading a table file: its saved forms, its numbers, its faults and its limits."""

import csv
import gzip
import math
from pathlib import Path

import numpy as np
import pytest

from fedveil_core.data.new_rows import read_site
from fedveil_core.data.tables import records
from fedveil_core.data.tables.records import Dialect
from fedveil_core.data.tables.table import read_table
from fedveil_core.errors import InputError
from support.saved_tables import saved_table
from support.small_tables import HEADER, ROWS, fit_table, text, workbook

pytestmark = pytest.mark.usefixtures("two_are_common")

SAVED_AS = {
    "clean": text(),
    "tabs": text(delimiter="\t"),
    "decimal commas": text(delimiter=";").replace(".", ","),
    "quoted decimal commas": text(quoting=csv.QUOTE_ALL).replace(".", ","),
    "grouped": text(delimiter=";").replace(".", ",").replace("1200", "1.200").replace("3400", "3\xa0400"),
    "gzip": gzip.compress(text().encode()),
    "byte-order mark": text().encode("utf-8-sig"),
    "utf-16": text(delimiter="\t").encode("utf-16"),
    "windows": text(lineterminator="\r\n").encode("cp1252"),
    "old mac line ends": text(lineterminator="\r"),
    "decomposed accent": text().replace("ü", "u\u0308", 1),
    "blank rows": text().replace("\n", "\n\n,,,\n  \n"),
    "title": "Outcome\nExported, by hand; in 2020\n\n" + text(),
    "sep line": "sep=;\n" + text(delimiter=";"),
    "case": text([name.upper() for name in HEADER]).replace("Oslo", "oslo", 1),
    "spaces": text().replace(",", " , ").replace("Net pay", "net_pay"),
    "column order": text(HEADER[::-1], [row[::-1] for row in ROWS]),
    "trailing delimiter": text().replace("\n", ",\n"),
    "index column": text(["", *HEADER], [[at, *row] for at, row in enumerate(ROWS)]),
    "two files joined": text(rows=ROWS[:2]) + "\ufeff" + text(rows=ROWS[2:]),
    "rows added under a typed header": text(rows=[])
    + "\ufeff"
    + text(ROWS[0], ROWS[1:], quoting=csv.QUOTE_ALL),
    "a long first row of empty cells": text().replace("ill", "ill" + "," * 40, 1),
    "comment and total": text() + "# the end\n160,,4608.625,\n",
    "xlsx": workbook(Notes=[["Read me"]], Data=[["Title"], [], HEADER, *ROWS]),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(configure, form):
    data = configure(SAVED_AS[form])
    pay = np.array([1200.5, -2.125, 3400.25, 10])
    expected = np.column_stack(
        [[-1, 1, -1, 1], [-1, 1, 1, -1], [1, -1, -1, 1], (pay - pay.mean()) / pay.std()]
    )

    at_another_site = read_site(fit_table(configure(text()))[0], data)
    for rows in (fit_table(data)[1], at_another_site):
        np.testing.assert_allclose(rows.x, expected, atol=1e-6)
        assert rows.y.tolist() == [0, 1, 1, 0]


def test_seeded_files_of_many_programs_and_languages_give_their_values(tmp_path):
    for saved in map(saved_table, range(60)):
        (tmp_path / "table").write_bytes(saved.content)
        named = None if saved.encoding.startswith(("utf", "cp1252")) else saved.encoding
        table = read_table(tmp_path / "table", saved.names[2:], Dialect(encoding=named))
        number, category, label = map(table.column, saved.names)
        assert table.numbers(number, np.arange(len(table))).tolist() == saved.numbers
        assert category.texts[category.codes].tolist() == saved.categories
        assert label.texts[label.codes].tolist() == saved.labels


def numbers(tmp_path, cells, *, delimiter=";", decimal="auto"):
    (tmp_path / "n.csv").write_text(text(["a", "b"], [[cell, 1] for cell in cells], delimiter=delimiter))
    table = read_table(tmp_path / "n.csv", ["a"], Dialect(decimal))
    return table.numbers(table.column("a"), np.arange(len(table))).tolist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "0.5"], [1234, 0.5]),
        (["-1.234", "1.000.000"], [-1234, 1e6]),
        (["1.2e3", "1234.567", "0.125"], [1200, 1234.567, 0.125]),
        (["$1,200.50", "3 €", "12.5%", "(7)", "7-", "−2"], [1200.5, 3, 0.125, -7, -7, -2]),
        (["1'234.5", "12,34,567", "１２"], [1234.5, 1234567, 12]),
        (["", "NA", "n/a", "?", "-", "NULL"], [math.nan] * 6),
    ],
)
def test_numbers_are_read_in_their_local_form(tmp_path, cells, expected):
    assert numbers(tmp_path, cells) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(("cell", "as_point", "as_comma"), [("1,234", 1234, 1.234), ("1.234", 1.234, 1234)])
def test_an_ambiguous_number_waits_for_the_users_word(tmp_path, cell, as_point, as_comma):
    with pytest.raises(InputError, match=rf'row 3, column "a": "{cell}".*data\.decimal'):
        numbers(tmp_path, ["5", cell])
    assert numbers(tmp_path, [cell], decimal="point") == [as_point]
    assert numbers(tmp_path, [cell], decimal="comma") == [as_comma]


def test_a_point_in_a_comma_separated_file_is_a_decimal_point(tmp_path):
    assert numbers(tmp_path, ["1.234"], delimiter=",") == [1.234]


@pytest.mark.parametrize("cell", ["1_2", "inf", "1e999", "1,2,3", "12 kg", "#DIV/0!", "--1"])
def test_what_only_resembles_a_number_is_refused(tmp_path, cell):
    with pytest.raises(InputError, match=r"row 3.*is not a number"):
        numbers(tmp_path, ["1", cell])


REFUSED = {
    "is empty": "\n\n",
    "no rows under its header": text(rows=[]),
    'no column "Outcome".*nearest is "Outcomes"': text().replace("Outcome", "Outcomes"),
    '2 columns named "Age"': text().replace("City", "Age"),
    'row 3, column "Age": "fifty" is not a number': text().replace("50", "fifty", 1),
    "row 2.*has 5 cells, and the header has 4": text().replace("1200.5", "1200,5"),
    "row 6.*has 1 cell,": text() + "Source: survey\n",
    "row 3.*has 3 cells, and the header has 4": text().replace("Oslo,", "", 1),
    "row 5.*has 7 cells, and the header has 4": text().replace("10.0,ill", "10.0,ill,,,late"),
    "row 2: a quotation mark": text().replace("ill", '"ill', 1),
    "row 3: a quotation mark": text().replace("Oslo", '"Oslo'),
    "row 6: a quotation mark": "Title\n" + text().replace("10.0", '"10".0'),
    "cannot be told. Save it as xlsx or as CSV in UTF-8": text().encode("utf-16-be"),
    r"cannot be told.*data\.encoding": text().replace("Zürich", "東京、").encode("cp932"),
    'row 6, column "Outcome".*"Total"': text() + "160,,4608,Total\n",
    "2 to 100 classes": text().replace("well", "ill"),
    "no column to learn from": "Outcome\na\nb\na\nb\n",
    "damaged or incomplete gzip": gzip.compress(text().encode())[:-12],
    "not a readable xlsx": SAVED_AS["xlsx"][:-200],
    r"old \.xls": b"\xd0\xcf\x11\xe0....",
    "is not text in UTF-8": bytes(range(256)),
    'several sheets: "A", "B"': workbook(A=[HEADER, *ROWS], B=[HEADER, *ROWS]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_cannot_be_read_names_the_place_and_the_cause(configure, cause):
    with pytest.raises(InputError, match=cause):
        fit_table(configure(REFUSED[cause]))


def test_the_sheet_and_the_encoding_can_be_named(configure):
    assert len(fit_table(configure(workbook(A=[HEADER, *ROWS], B=[HEADER, *ROWS * 2]), sheet="b"))[1]) == 8
    assert (
        "was read as Windows-1252"
        in read_table(Path(configure(SAVED_AS["windows"]).path), [], Dialect()).notes[0]
    )
    russian = text().replace("Zürich", "Москва").encode("cp1251")
    assert "City = Москва" in fit_table(configure(russian, encoding="cp1251"))[0].feature_names


def test_a_changed_file_is_read_again(configure):
    data = configure(text())
    assert len(fit_table(data)[1]) == 4
    with open(data.path, "w", encoding="utf-8") as file:
        file.write(text(rows=ROWS * 2))
    assert len(fit_table(data)[1]) == 8


def test_a_table_of_many_blocks_keeps_its_rows_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("fedveil_core.data.tables.table._BLOCK_CELLS", 3000)
    expected = np.random.default_rng(0).normal(size=9000).round(4).tolist()
    assert numbers(tmp_path, expected, delimiter=",") == expected


def test_a_table_past_the_limit_is_refused_before_it_is_parsed(configure, monkeypatch):
    monkeypatch.setattr(records, "_split", None)
    with pytest.raises(InputError, match="more than 5,000,000 rows"):
        fit_table(configure(gzip.compress(b"a,Outcome\n" + b"1,1\n" * 5_000_001, 1)))
    with pytest.raises(InputError, match="more than 50,000,000 cells"):
        fit_table(configure("a," * 100 + "Outcome\n" + "1,1\n" * 500_000))


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("row", [0, 99])
def test_a_long_cell_is_read(configure, quoting, row):
    rows = [[at + 0.5, "x" * 200_000 * (at == row), "ab"[at % 2]] for at in range(100)]
    data = configure(text(["dose", "remarks", "Outcome"], rows, quoting=quoting), ignore=["remarks"])
    assert fit_table(data)[1].y.tolist() == [0, 1] * 50


@pytest.mark.parametrize("rows", [0, 99])
def test_a_cell_past_the_limit_is_blamed_on_its_length(configure, rows):
    with pytest.raises(InputError, match=f"row {rows + 2}: a cell is longer than 16,777,216"):
        fit_table(configure("a,Outcome\n" + "1,x\n" * rows + "9" * (2**24 + 1) + ",y\n"))


def test_control_characters_are_spelled_out_in_errors_and_warnings(configure, caplog):
    name, shown = "a\x1b[2J\x9b\u202e\u2066", r'"a\x1b[2J\x9b\u202e\u2066"'
    fit_table(configure(text([name, "Outcome"], [[1, "x"], ["", "y"], [2, "x"], [3, "y"]])))
    with pytest.raises(InputError) as refusal:
        fit_table(configure(text().replace("50", name, 1)))
    assert shown in caplog.text and shown in str(refusal.value)
