import csv
import gzip
import io
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from fedveil_core.config import build_config
from fedveil_core.data.encoder import Encoder
from fedveil_core.data.fitting import fit_table
from fedveil_core.data.scenario import load_scenario
from fedveil_core.data.tables import records
from fedveil_core.data.tables.records import Dialect
from fedveil_core.data.tables.table import read_table
from fedveil_core.errors import InputError
from support.saved_tables import saved_table

HEADER = ["Age", "City", "Net pay", "Outcome"]
ROWS = [
    [30, "Zürich", 1200.5, "ill"],
    [50, "Oslo", -2.125, "well"],
    [30, "Oslo", 3400.25, "well"],
    [50, "Zürich", 10.0, "ill"],
]


def text(header=HEADER, rows=ROWS, **style):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **style}).writerows([header, *rows])
    return buffer.getvalue()


def workbook(**sheets):
    book, buffer = openpyxl.Workbook(write_only=True), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


@pytest.fixture
def configure(tmp_path):
    def write(content, **data):
        path = tmp_path / f"table-{len(list(tmp_path.iterdir()))}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return build_config({"data": {"name": "table", "path": path, "label": "Outcome", **data}}).data

    return write


def scenario(data):
    return load_scenario(build_config().model_copy(update={"data": data}))


SAVED_AS = {
    "clean": text(),
    "tabs": text(delimiter="\t"),
    "decimal commas": text(delimiter=";").replace(".", ","),
    "quoted decimal commas": text(quoting=csv.QUOTE_ALL).replace(".", ","),
    "grouped": text(delimiter=";").replace(".", ",").replace("1200", "1.200").replace("3400", "3\xa0400"),
    "gzip": gzip.compress(text().encode()),
    "byte-order mark": text().encode("utf-8-sig"),
    "utf-16": text(delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": text().encode("utf-16-be"),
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

    _, rows = fit_table(data)
    at_another_site = fit_table(configure(text()))[0].read(data.path, labelled=True)
    for x, y in ((rows.x, rows.y), at_another_site):
        np.testing.assert_allclose(x, expected, atol=1e-6)
        assert y.tolist() == [0, 1, 1, 0]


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
    "mixes encodings: line 5 reads as UTF-8": text(rows=ROWS[:3]).encode("cp1252")
    + "50,Zürich,10,ill\n".encode(),
    r"or Windows-1252.*data\.encoding": text().replace("Zürich", "東京、").encode("cp932"),
    'row 6, column "Outcome".*"Total"': text() + "160,,4608,Total\n",
    "2 to 100 classes": text().replace("well", "ill"),
    "no column to learn from": "Outcome\na\nb\na\nb\n",
    "damaged or incomplete gzip": gzip.compress(text().encode())[:-12],
    "not a readable xlsx": SAVED_AS["xlsx"][:-200],
    r"old \.xls": b"\xd0\xcf\x11\xe0....",
    "is damaged, or is not text": bytes(range(256)),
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


def test_numbers_can_be_declared_categories(configure):
    encoder, _ = fit_table(configure(text().replace("50", "50.0", 1), categorical=["age"], ignore=["city"]))
    assert encoder.feature_names == ["Age = 30", "Age = 50", "Net pay"]
    with pytest.raises(InputError, match=r'"Cty", which data\.ignore asks for'):
        fit_table(configure(text(), ignore=["Cty"]))


def test_empty_and_unknown_cells_are_filled_with_a_warning(configure, caplog):
    encoder, _ = fit_table(configure(text()))
    new = configure("Age,City,Net pay\n,Lima,10\n30,,10\n").path
    x, y = encoder.read(new, labelled=False)
    assert y is None and encoder.original_units(x) == [[40, "", 10], [30, "", 10]]
    assert (
        'row 2, column "Age" is empty' in caplog.text and 'row 2, column "City" is not among' in caplog.text
    )


def test_a_label_that_the_validation_file_lacks_is_refused_only_for_training(configure):
    encoder, _ = fit_table(configure(text()))
    new = configure(text().replace("well", "unsure", 1)).path
    assert len(encoder.read(new, labelled=False)[0]) == 4
    with pytest.raises(InputError, match='row 3, column "Outcome": "unsure" is not among the classes'):
        encoder.read(new, labelled=True)


def patients(count):
    return [[at + 1, f"name {at}", at * 7 % 11, "ab"[at % 2]] for at in range(count)]


def test_columns_that_identify_rows_are_warned_about(configure):
    content = text(["number", "name", "dose", "Outcome"], patients(200))
    found = scenario(configure(content))
    assert [note.split('"')[1] for note in found.notes if "looks like a row id" in note] == ["number", "name"]
    assert b"name 1" not in found.encoder.to_bytes()
    assert scenario(configure(content, ignore=["number", "name"])).notes == []


def test_only_validation_rows_shape_the_encoder(configure):
    rows = [[at, "north", "ab"[at % 2]] for at in range(200)]
    before = scenario(configure(text(["n", "side", "Outcome"], rows), partition="iid"))
    kept = {round(n) for n, _ in before.encoder.original_units(before.validation.x)}
    changed = [row if row[0] in kept else [-9999, "secret", row[2]] for row in rows]
    after = scenario(configure(text(["n", "side", "Outcome"], changed), partition="iid"))
    assert after.encoder.to_bytes() == before.encoder.to_bytes()
    assert "secret" not in str(after.notes)


def test_a_changed_file_is_read_again(configure):
    data = configure(text())
    assert len(fit_table(data)[1]) == 4
    with open(data.path, "w", encoding="utf-8") as file:
        file.write(text(rows=ROWS * 2))
    assert len(fit_table(data)[1]) == 8


def test_a_table_of_many_blocks_keeps_its_rows_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_CELLS", 3000)
    expected = np.random.default_rng(0).normal(size=9000).round(4).tolist()
    assert numbers(tmp_path, expected, delimiter=",") == expected


@pytest.mark.parametrize("row", [255, 256, 257, 600])
@pytest.mark.parametrize("fault", ['"1,2', "1", "1,2,3"])
def test_a_faulty_row_is_found_in_any_block(tmp_path, monkeypatch, row, fault):
    monkeypatch.setattr(records, "_BLOCK_CELLS", 1)
    (tmp_path / "table").write_text("a,b\n" + "1,2\n" * (row - 2) + fault + "\n1,2" * 9)
    with pytest.raises(InputError, match=rf"row {row}\b"):
        read_table(tmp_path / "table", ["a"], Dialect())


def test_a_table_past_the_limit_is_refused_before_it_is_parsed(configure, monkeypatch):
    monkeypatch.setattr(records.pd, "read_csv", None)
    with pytest.raises(InputError, match="more than 5,000,000 rows"):
        fit_table(configure(gzip.compress(b"a,Outcome\n" + b"1,1\n" * 5_000_001, 1)))
    with pytest.raises(InputError, match="more than 50,000,000 cells"):
        fit_table(configure("a," * 100 + "Outcome\n" + "1,1\n" * 500_000))


def measurements(count=120, width=3):
    random = np.random.default_rng(0)
    return [[at % 2, *random.normal(5, 2, width).round(3).tolist()] for at in range(count)]


def passengers(count=120):
    """Mixed records. The first ticket is text, as a fifth of them are."""
    return [
        [
            f"name {at}",
            "A/5 " * (at % 5 == 0) + str(at * 37),
            ["S", "C", "Q"][at % 3],
            20 + at % 40,
            "MB"[at % 2],
        ]
        for at in range(count)
    ]


WITHOUT_HEADER = {
    "numbers": (measurements(), "0"),
    "a later record holds the label's name": (measurements(), "1"),
    "no record holds it": (measurements(), "Outcome"),
    "two columns": (measurements(width=1), "0"),
    "four records": (measurements(4), "0"),
    "records that repeat": (measurements(4) * 30, "0"),
    "an empty cell": ([[0, "NA", 5.1, 4.2], *measurements()], "0"),
    "small whole numbers": ([[at % 2, 1 + at % 3, 2 + at % 5] for at in range(120)], "0"),
    "text and numbers": (passengers(), "M"),
    "text": ([["xy"[at % 2], "rgb"[at % 3], "pqrst"[at % 5]] for at in range(120)], "x"),
}


@pytest.mark.parametrize("kind", WITHOUT_HEADER)
def test_a_first_record_is_never_taken_for_column_names(configure, kind):
    rows, label = WITHOUT_HEADER[kind]
    for content in (text(rows[0], rows[1:]), workbook(Data=rows)):
        with pytest.raises(InputError, match=r"seems to have no header.*Put a header row"):
            fit_table(configure(content, label=label))


@pytest.mark.parametrize(
    "header",
    [
        [0, 1],
        [0, 1, 2, 3],
        list(range(30)),
        ["0", "x", "y", "z"],
        [0, 1990, 2005, 2020],
        ["class", 2019, 2020, 2021],
        ["class", 4.1, 4.6, 6.3],
        [1, 400.5, 402.7, 409.1, 410.2],
    ],
)
def test_a_header_may_look_like_numbers(configure, header):
    rows = measurements(width=len(header) - 1)
    for content in (text(header, rows), workbook(Data=[header, *rows])):
        encoder, found = fit_table(configure(content, label=str(header[0])))
        assert found.y.tolist() == [row[0] for row in rows]
        assert sorted(encoder.columns) == sorted(map(str, header[1:]))


def test_new_rows_need_their_header_too(configure):
    rows = measurements(width=2)
    encoder, _ = fit_table(configure(text([0, 1, 2], rows), label="0"))
    assert len(encoder.read(configure(text([1, 2], [rows[0][1:]])).path, labelled=False)[0]) == 1
    whole = [[at % 2, 1 + at % 3, 2 + at % 5] for at in range(60)]
    for bare in (rows, whole):
        for labelled in (True, False):
            with pytest.raises(InputError, match="seems to have no header"):
                encoder.read(configure(text(bare[0], bare[1:])).path, labelled=labelled)


def labelled_as(labels):
    return text(["dose", "Outcome"], [[at + 0.5, label] for at, label in enumerate(labels)])


def test_spellings_that_differ_in_case_are_merged_with_a_warning_or_kept_apart(configure, caplog):
    content = text(["gene", "Outcome"], [["BB", "AA"], ["Bb", "Aa"], ["bb", "aa"], ["BB", "c"]] * 2)
    assert fit_table(configure(content))[1].y.tolist() == [0, 0, 0, 1] * 2
    for spellings in ('"AA", "Aa", "aa"', '"BB", "Bb", "bb"'):
        assert f"{spellings}. To keep them apart, train with data.case_sensitive = true" in caplog.text
    with pytest.raises(InputError, match=r'has 1: .*"AA", "Aa".*data\.case_sensitive'):
        fit_table(configure(labelled_as(["AA", "Aa"] * 2)))

    caplog.clear()
    data = configure(content, case_sensitive=True)
    encoder, rows = fit_table(data)
    assert encoder.class_names == ["AA", "Aa", "aa", "c"] and rows.y.tolist() == [0, 1, 2, 3] * 2
    assert encoder.feature_names == ["gene = BB", "gene = Bb", "gene = bb"]
    x, y = replace(Encoder.from_bytes(encoder.to_bytes()), dialect=Dialect()).read(data.path, labelled=True)
    assert x.argmax(axis=1).tolist() == [0, 1, 2, 0] * 2 and y.tolist() == [0, 1, 2, 3] * 2
    assert not caplog.text


def test_a_site_is_told_when_its_spelling_is_merged(configure, caplog):
    encoder, _ = fit_table(configure(labelled_as(["AA", "b"] * 2)))
    assert encoder.read(configure(labelled_as(["aa", "b"])).path, labelled=True)[1].tolist() == [0, 1]
    assert '"AA", "aa"' in caplog.text


@pytest.mark.parametrize(
    ("labels", "missing", "classes", "warning"),
    [
        (["EU", "NA", "", "?"], None, ["EU", "NA"], 'has "NA" as a class'),
        (["F", "N", "Na"], None, ["F", "N", "Na"], 'has "Na" as a class'),
        (["high", "N/A", "nan", "None", "null"], None, ["high", "N/A", "nan", "None", "null"], "as a class"),
        (["0", "1", "None"], None, ["0", "1", "None"], 'has "None" as a class'),
        (["0", "1", "NA", "nan"], None, ["0", "1"], 'left out: 4. That includes those marked "NA", "nan"'),
        (["FALSE", "TRUE", "NA"], None, ["FALSE", "TRUE"], 'marked "NA"'),
        (["a", "b", "NaN", "#N/A"], None, ["a", "b"], 'marked "#N/A", "NaN"'),
        (["ill", "well", "NA", "unsure"], ["NA", "unsure"], ["ill", "well"], 'marked "NA", "unsure"'),
        (["0", "1", "NA", ""], [], ["0", "1", "NA"], "left out: 2."),
    ],
)
def test_a_label_such_as_na_is_a_class_or_is_missing_and_never_silently(
    configure, caplog, labels, missing, classes, warning
):
    data = configure(labelled_as(labels * 2), missing_labels=missing)
    encoder, rows = fit_table(data)
    expected = [classes.index(label) for label in labels * 2 if label in classes]
    assert encoder.class_names == classes and rows.y.tolist() == expected
    assert warning in caplog.text
    assert encoder.read(data.path, labelled=True)[1].tolist() == expected


def test_a_single_na_is_no_class_and_a_category_na_is_warned_about(configure, caplog):
    assert fit_table(configure(text() + "40,NA,1,ill\n40,Oslo,1,NA\n"))[0].class_names == ["ill", "well"]
    assert 'marked "NA"' in caplog.text and 'column "City", "NA" counts as an empty cell' in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n,\n1,2\n\n,\n3,4\n\n",
        "a;b\r\n ; \r\n1;2\r\nNA;\r\n3;4",
        'a\n\n1\n""\n3\n\n',
        workbook(Data=[["a", "b"], [], [1, 2], [None, None], [3, 4], [], [None, ""]]),
    ],
    ids=["commas", "semicolons", "one column", "xlsx"],
)
def test_a_record_of_empty_cells_keeps_its_place_among_new_rows(configure, content):
    encoder, _ = fit_table(configure("a,Outcome\n1,x\n2,y\n2,x\n3,y\n"))
    x, _ = encoder.read(configure(content).path, labelled=False)
    assert encoder.original_units(x) == [[2], [1], [2], [3]]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("row", [0, 99])
def test_a_long_cell_is_read(configure, quoting, row):
    rows = [[at + 0.5, "x" * 200_000 * (at == row), "ab"[at % 2]] for at in range(100)]
    data = configure(text(["dose", "remarks", "Outcome"], rows, quoting=quoting), ignore=["remarks"])
    assert fit_table(data)[1].y.tolist() == [0, 1] * 50


@pytest.mark.parametrize(
    ("rows", "cause"), [(0, "a line longer than"), (99, "row 101: a cell is longer than")]
)
def test_a_cell_past_the_limit_is_blamed_on_its_length(configure, rows, cause):
    with pytest.raises(InputError, match=f"{cause} 16,777,216"):
        fit_table(configure("a,Outcome\n" + "1,x\n" * rows + "9" * (2**24 + 1) + ",y\n"))


def test_control_characters_are_spelled_out_in_errors_and_warnings(configure, caplog):
    name, shown = "a\x1b[2J\x9b\u202e\u2066", r'"a\x1b[2J\x9b\u202e\u2066"'
    fit_table(configure(text([name, "Outcome"], [[1, "x"], ["", "y"], [2, "x"], [3, "y"]])))
    with pytest.raises(InputError) as refusal:
        fit_table(configure(text().replace("50", name, 1)))
    assert shown in caplog.text and shown in str(refusal.value)
