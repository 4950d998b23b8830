"""How a table's columns become features and classes."""

import pytest

from fedveil_core.config import build_config
from fedveil_core.data.new_rows import read_site
from fedveil_core.data.scenario import load_scenario
from fedveil_core.data.verbatim import read_schema
from fedveil_core.errors import InputError
from support.small_tables import fit_table, text, to_predict, workbook

pytestmark = pytest.mark.usefixtures("two_are_common")


def scenario(data):
    return load_scenario(build_config().model_copy(update={"data": data}))


def test_numbers_can_be_declared_categories(configure):
    encoder, _ = fit_table(configure(text().replace("50", "50.0", 1), categorical=["age"], ignore=["city"]))
    assert encoder.feature_names == ["Age = 30", "Age = 50", "Net pay"]
    with pytest.raises(InputError, match=r'"Cty", which data\.ignore asks for'):
        fit_table(configure(text(), ignore=["Cty"]))


def test_empty_and_unknown_cells_are_filled_with_a_warning(configure, caplog):
    encoder, _ = fit_table(configure(text()))
    new = configure("Age,City,Net pay\n,Lima,10\n30,,10\n").path
    assert encoder.original_units(to_predict(encoder, new)) == [[40, "", 10], [30, "", 10]]
    assert (
        'row 2, column "Age" is empty' in caplog.text and 'row 2, column "City" is not among' in caplog.text
    )


def test_a_label_that_the_validation_file_lacks_is_refused_only_for_training(configure):
    encoder, _ = fit_table(configure(text()))
    new = configure(text().replace("well", "unsure", 1))
    assert len(to_predict(encoder, new.path)) == 4
    with pytest.raises(InputError, match='row 3, column "Outcome": "unsure" is not among the classes'):
        read_site(encoder, new)


def test_only_validation_rows_shape_the_encoder(configure):
    rows = [[at + 0.5, "north", "ab"[at % 2]] for at in range(200)]
    before = scenario(configure(text(["n", "side", "Outcome"], rows), partition="iid"))
    kept = {round(n, 1) for n, _ in before.encoder.original_units(before.validation.x)}
    changed = [row if row[0] in kept else [-9999, "secret", row[2]] for row in rows]
    after = scenario(configure(text(["n", "side", "Outcome"], changed), partition="iid"))
    assert after.encoder.to_bytes() == before.encoder.to_bytes()
    assert "secret" not in str(after.notes)


def labelled_as(labels):
    return text(["dose", "Outcome"], [[at + 0.5, label] for at, label in enumerate(labels)])


def test_spellings_that_differ_in_case_are_merged_with_a_warning_or_kept_apart(configure, caplog):
    content = text(["gene", "Outcome"], [["BB", "AA"], ["Bb", "Aa"], ["bb", "aa"], ["BB", "c"]] * 2)
    assert fit_table(configure(content))[1].y.tolist() == [0, 0, 0, 1] * 2
    for column in ("Outcome", "gene"):
        assert f'row 3, column "{column}" differs only in case' in caplog.text
    with pytest.raises(InputError, match=r"has 1: .*only in case.*data\.case_sensitive"):
        fit_table(configure(labelled_as(["AA", "Aa"] * 2)))

    caplog.clear()
    data = configure(content, case_sensitive=True)
    encoder, rows = fit_table(data)
    assert encoder.class_names == ["AA", "Aa", "aa", "c"] and rows.y.tolist() == [0, 1, 2, 3] * 2
    assert encoder.feature_names == ["gene = BB", "gene = Bb", "gene = bb"]
    site = read_site(read_schema(encoder.to_bytes()), configure(content))
    assert site.x.argmax(axis=1).tolist() == [0, 1, 2, 0] * 2 and site.y.tolist() == [0, 1, 2, 3] * 2
    assert not caplog.text


def test_a_site_is_told_when_its_spelling_is_merged(configure, caplog):
    encoder, _ = fit_table(configure(labelled_as(["AA", "b"] * 2)))
    assert read_site(encoder, configure(labelled_as(["aa", "b"]))).y.tolist() == [0, 1]
    assert 'row 2, column "Outcome" differs only in case' in caplog.text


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
    assert read_site(encoder, data).y.tolist() == expected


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
def test_a_record_of_empty_cells_keeps_its_place_among_new_rows(configure, caplog, content):
    encoder, _ = fit_table(configure("a,Outcome\n1,x\n2,y\n2,x\n3,y\n"))
    x = to_predict(encoder, configure(content).path)
    assert encoder.original_units(x) == [[2], [1], [2], [3]]
    assert "still count as records: 2" in caplog.text
