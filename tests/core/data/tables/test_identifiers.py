"""Which columns, categories and classes may enter a schema. All names are made up."""

import tomllib

import numpy as np
import pytest

from fedveil_core.config import build_config, dump_config, parse_settings
from fedveil_core.data.scenario import load_scenario
from fedveil_core.errors import InputError
from support.own_data import scenario_of
from support.small_tables import fit_table, text

RANDOM = np.random.default_rng(0)
ROW = np.arange(600)
PERSON = ROW // 20
COIN = RANDOM.integers(2, size=600)
WORDS = np.array(["".join(word) for word in RANDOM.choice(list("klmnoprstuv"), (600, 7))])
NAMES = np.array([f"Ida {word.title()}" for word in WORDS])


def table(labels, **columns):
    doses = RANDOM.normal(size=600).round(2)
    return text(["dose", *columns, "Outcome"], zip(doses, *columns.values(), labels, strict=True))


IDENTIFIERS = {
    "names, once each": (NAMES, COIN),
    "nicknames that repeat": (WORDS[PERSON], COIN),
    "six full names": (NAMES[ROW % 6], COIN),
    "fifteen nicknames with one label each": (WORDS[ROW % 15], ROW % 15 % 2),
    "names among a filler": (np.where(ROW % 4, "none", WORDS[PERSON]), COIN),
    "three addresses": ([f"{word}@example.org" for word in WORDS[ROW % 3]], COIN),
    "ten serial numbers": ([f"P-{n % 10:04}" for n in ROW], COIN),
    "free text": ([f"seen by {word} today" for word in WORDS], COIN),
    "row numbers": (RANDOM.permutation(ROW), COIN),
    "patients counted from 1": (PERSON + 1, PERSON % 2),
    "patients whose label changes": (PERSON + 1001, COIN),
    "patients whose label seldom changes": (500 + 7 * (ROW % 30), (ROW % 2) ^ (ROW < 25)),
    "patients counted by class": (PERSON + 1, PERSON // 15),
    "scattered patient numbers": (RANDOM.choice(9000, 30, replace=False)[ROW % 30], ROW % 30 % 2),
    "round patient numbers": (1000 + 10 * PERSON, PERSON % 2),
    "patient numbers of eight digits": (10_000_001 + 3 * PERSON, COIN),
    "long patient numbers": (480_017 + 13 * PERSON, COIN),
    "long numbers, once each": (RANDOM.integers(10**8, 10**9, 600), COIN),
}
AGES = np.sort(RANDOM.integers(18, 90, 600))
ORDINARY = {
    "ward": (np.array(["Ward North", "Ward South", "Ward Two", "Ward Red", "Ward Blue"])[ROW % 5], COIN),
    "region": (np.array(["North East", "North West", "South East", "South West", "New Town"])[ROW % 5], COIN),
    "diagnosis": (WORDS[ROW % 12], ROW % 2),
    "ward_id": (ROW % 6, ROW % 2),
    "age": (AGES, AGES > 50),
    "age at entry": (30 + PERSON, PERSON % 2),
    "born": (1950 + PERSON, PERSON % 2),
    "hour": (ROW % 24, (ROW % 24 > 7) & (ROW % 24 < 18)),
    "day of study": (PERSON + 1, COIN),
    "grams": (RANDOM.integers(500, 5000, 600), ROW < 12),
    "income": (RANDOM.integers(20_000, 90_000, 600), COIN),
    "time": (1_700_000_003 + 61 * ROW, COIN),
    "body mass index": (RANDOM.integers(17, 40, 600), COIN),
}


@pytest.mark.parametrize("kind", IDENTIFIERS)
def test_a_column_that_tells_people_apart_is_left_out_by_name(configure, caplog, kind):
    cells, labels = IDENTIFIERS[kind]
    assert fit_table(configure(table(labels, x=cells), classes=["0", "1"]))[0].columns == ["dose"]
    assert 'column "x" seems to tell people' in caplog.text


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_column_is_learnt(configure, caplog, name):
    cells, labels = ORDINARY[name]
    assert name in fit_table(configure(table(labels, **{name: cells})))[0].columns
    assert not caplog.text


def test_a_columns_name_gives_few_people_away_and_the_config_keeps_any_column(configure):
    content = table(COIN, **{"Patient No.": ROW % 11, "county": WORDS[ROW % 30], "day": ROW})
    assert fit_table(configure(content))[0].columns == ["dose"]
    encoder, _ = fit_table(configure(content, categorical=["county"], numeric=["day"]))
    assert encoder.columns == ["county", "day", "dose"] and len(encoder.feature_names) == 32


@pytest.mark.parametrize("keys", [{}, {"ignore": ["who"]}])
def test_one_persons_many_rows_make_no_category_common(configure, keys):
    content = table(COIN, who=NAMES[PERSON], ward=np.where(PERSON < 4, "isolation", "general"))
    assert fit_table(configure(content, **keys))[0].feature_names == ["dose", "ward = general"]
    encoder, rows = fit_table(configure(content, categories={"Ward": ["isolation", "general"]}, **keys))
    assert encoder.feature_names[1:] == ["ward = isolation", "ward = general"]
    assert (rows.x[:, 1] > 0).tolist() == (PERSON < 4).tolist()


def test_few_validation_rows_keep_common_categories_and_no_rare_one(configure):
    content = table(COIN, ward=np.where(ROW < 40, NAMES[ROW // 2], np.where(COIN, "east", "west")))
    for count in (10, 400):
        config = build_config().model_copy(update={"data": configure(content, validation_rows=count)})
        assert load_scenario(config).encoder.feature_names == ["dose", "ward = east", "ward = west"]


def test_patients_whom_each_site_counts_from_one_are_left_out(tmp_path):
    sites = {name: tmp_path / f"{name}.csv" for name in "ab"}
    for shift, path in enumerate(sites.values()):
        path.write_text(table((PERSON + shift) % 2, x=PERSON + 1))
    assert scenario_of(name="table", label="Outcome", sites=sites).encoder.columns == ["dose"]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.where(ROW < 4, "odd", "usual"), '"odd" has fewer than 5 rows'),
        (np.where(PERSON < 2, "odd", "usual"), 'fewer than 5 people, going by column "who"'),
        (NAMES[ROW % 7], "look like names"),
    ],
)
def test_a_class_that_gives_people_away_must_be_declared(configure, labels, cause):
    content = table(labels, who=NAMES[PERSON])
    with pytest.raises(InputError, match=rf"{cause}.*data\.classes"):
        fit_table(configure(content))
    classes = sorted(set(labels.tolist()), reverse=True)
    encoder, rows = fit_table(configure(content, classes=classes))
    assert encoder.class_names == classes and [classes[y] for y in rows.y] == labels.tolist()


def test_categories_can_be_typed_and_stored():
    typed = parse_settings(["data.categories.floor=1,2", "data.categories.no. of beds=7", "data.classes=0,1"])
    config = build_config({"data": {"name": "table", "categories": {"ward": ["a"]}}}, typed)
    assert dict(config.data.categories) == {"ward": ("a",), "floor": ("1", "2"), "no. of beds": ("7",)}
    assert build_config(tomllib.loads(dump_config(config))) == config
