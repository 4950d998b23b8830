"""Telling a header from a first record."""

import numpy as np
import pytest

from fedveil_core.data.new_rows import read_site
from fedveil_core.errors import InputError
from support.small_tables import fit_table, text, to_predict, workbook

pytestmark = pytest.mark.usefixtures("two_are_common")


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
    assert len(to_predict(encoder, configure(text([1, 2], [rows[0][1:]])).path)) == 1
    whole = [[at % 2, 1 + at % 3, 2 + at % 5] for at in range(60)]
    for bare in (rows, whole):
        new = configure(text(bare[0], bare[1:]))
        with pytest.raises(InputError, match="seems to have no header"):
            read_site(encoder, new)
        with pytest.raises(InputError, match="seems to have no header"):
            to_predict(encoder, new.path)
