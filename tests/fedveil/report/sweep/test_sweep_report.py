import json

import pytest

from fedveil._report import write_report
from fedveil_core.errors import InputError
from support.report_folders import Parsed, cell, write_lines, write_sweep


def report(folder, cells):
    return Parsed(write_report(write_sweep(folder, cells)))


def test_rules_are_crossed_with_attacks_and_compared_with_one_oracle(tmp_path):
    results = {
        ("fbs", "scale"): (0.90, 0.92),
        ("fbs", "alie"): (0.80, 0.82),
        ("oracle", "scale"): (0.93, 0.95),
    }
    cells = [cell(*key, seed, value) for key, values in results.items() for seed, value in enumerate(values)]
    page = report(tmp_path, cells)
    assert ["Rule", "scale", "alie", "Worst mean"] in page.rows
    # With two runs, the interval is 12.706 times half their difference. It stops at 100%.
    assert ["fbs", "91.0 [78.3, 100.0]", "81.0 ± 12.7", "81.0"] in page.rows
    assert ["oracle", "94.0 [81.3, 100.0]", "–", "94.0"] in page.rows
    assert ["fbs", "-3.0 ± 0.0", "-13.0 ± 0.0", "-13.0"] in page.rows
    assert (tmp_path / "summary.csv").read_text().count("\n") == 4


def test_rules_with_and_without_a_generator_share_a_table_and_an_oracle(tmp_path):
    rules = {"fbs": (None, 0.9), "median": (False, 0.7), "oracle": (False, 0.95)}
    cells = [
        {"model.generator": generator} | cell(rule, attack, 0, accuracy)
        for rule, (generator, accuracy) in rules.items()
        for attack in ("scale", "alie")
    ]
    rows = report(tmp_path, cells).rows
    at = rows.index(["fbs", "-5.0", "-5.0", "-5.0"])
    assert rows[at + 1] == ["median, no generator", "-25.0", "-25.0", "-25.0"]


def test_the_pareto_front_leaves_out_what_is_beaten_and_the_oracle(tmp_path):
    points = {"a": (1, 0.7), "b": (2, 0.6), "c": (3, 0.9), "d": (3, 0.8), "e": (4, 0.9), "oracle": (1, 1.0)}
    page = report(tmp_path, [cell(rule, "none", 0, share, cpu=cpu) for rule, (cpu, share) in points.items()])
    front = page.trace("Accuracy against CPU time", "Pareto")
    assert (front["x"], front["y"]) == ([1, 3], [0.7, 0.9])


def test_setups_under_different_attacks_are_not_on_one_front(tmp_path):
    page = report(tmp_path, [cell("fbs", "none", 0, 0.9), cell("fbs", "scale", 0, 0.5)])
    assert page.trace("Accuracy against bytes (scale)", "Pareto")["y"] == [0.5]


def test_epsilon_comes_with_its_terms_and_seeded_noise_has_no_place_on_its_axis(tmp_path):
    cells = [
        cell("fbs", "none", 0, 0.9),
        cell("fbs", "none", 0, 0.7, epsilon=3),
        cell("fbs", "none", 0, 0.8, epsilon=1, private=False),
    ]
    page = report(tmp_path, cells)
    figure = page.figures["Accuracy against ε under dp-sgd"]
    assert figure["layout"]["xaxis"]["title"]["text"] == "ε at δ = 1e-05, for one row of a client's data"
    assert figure["layout"]["shapes"][0]["y0"] == 0.9
    assert [(trace["x"], trace["y"]) for trace in figure["data"]] == [([3], [0.7])] * 2
    assert page.trace("Accuracy against bytes", "NOT PRIVATE")["y"] == [0.8]
    assert not any("ε" in title for title in report(tmp_path, cells[::2]).figures)


def test_noise_at_the_key_holders_is_marked_and_shares_no_front_with_local_noise(tmp_path):
    cells = [
        {"dp.noise_at": where} | cell("fbs", "none", 0, accuracy, epsilon=3)
        for where, accuracy in (("client", 0.5), ("keyholder", 0.9))
    ]
    page = report(tmp_path, cells)
    assert page.trace("Accuracy against ε under dp-sgd", "Pareto")["y"] == [0.5]
    weaker = page.figures["Accuracy against ε under dp-sgd at the key holders, a weaker trust model"]
    assert weaker["layout"]["xaxis"]["title"]["text"].endswith("only if a key holder is honest")
    table = (tmp_path / "table.md").read_text()
    assert "| 90.0 | 3 (row)† |" in table and "| 50.0 | 3 (row) |" in table and "† A weaker trust" in table


def test_marks_stand_at_their_values_and_error_bars_stop_at_all_and_none(tmp_path):
    results = {"a": (0.9, 1.0), "b": (0.0, 0.1), "c": (0.5, 0.52)}
    cells = [cell(rule, "none", *run) for rule, values in results.items() for run in enumerate(values)]
    figures = report(tmp_path, cells).figures
    for title, cost in (("Accuracy against bytes", 25_000_000), ("Accuracy against CPU time", 10)):
        assert [trace["x"] for trace in figures[title]["data"]] == [[cost]] * 4
    _, *traces = figures["Accuracy against CPU time"]["data"]
    assert traces[0]["y"][0] + traces[0]["error_y"]["array"][0] == pytest.approx(1)
    assert traces[1]["y"][0] - traces[1]["error_y"]["arrayminus"][0] == pytest.approx(0)


def test_a_list_that_the_first_release_wrote_in_two_ways_reads_the_same(tmp_path):
    done = {"data.ignore": "('id', 'day')"} | cell("fbs", "none", 0, 0.9)
    refused = {"data.ignore": "['id', 'day']"} | cell("krum", "none", 0, None) | {"status": "impossible"}
    assert ["data.ignore", '["id", "day"]'] in report(tmp_path, [done, refused]).rows


def test_absolute_paths_in_the_folder_of_an_earlier_release_reach_no_page_or_table(tmp_path):
    sites = [json.dumps([["north", f"/home/ann/{split}/n.csv"]]) for split in ("even", "skewed")]
    cells = [{"data.sites": each} | cell("fbs", "none", 0, 0.9) for each in sites]
    assert ["north: skewed/n.csv", "none"] in [row[:2] for row in report(tmp_path, cells).rows]
    for name in ("report.html", "table.md", "table.tex", "summary.csv"):
        assert "/home/ann" not in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    ("settings", "stored", "shown"),
    [
        ({}, {"attacker_weight_share": 0.1, "attacker_statistic_rounds": 0}, "10.0%"),
        ({}, {"attacker_statistic_rounds": 0}, "no attack"),
        ({}, {"attacker_statistic_rounds": 3}, "not defined"),
        # The summaries of earlier releases.
        ({}, {"attacker_weight_share": 0.1}, "10.0% over all rounds"),
        ({"aggregation.rule": "median"}, {"attacker_weight_share": 0.1}, "not defined"),
    ],
)
def test_the_attackers_weight_says_if_it_is_not_that_of_the_attack(tmp_path, settings, stored, shown):
    path = write_sweep(tmp_path, [cell("fbs", "scale", 0, 0.9) | settings | stored]) / "cells.jsonl"
    record = json.loads(path.read_text())
    write_lines(path, [record | {"summary": record["summary"] | stored}])
    rows = Parsed(write_report(tmp_path)).rows
    [at] = [at for at, row in enumerate(rows) if "Attackers' weight" in row]
    assert rows[at + 1][rows[at].index("Attackers' weight")] == shown


def test_scores_come_with_intervals_and_only_for_rules_that_have_them(tmp_path):
    scored = [cell("fbs", "scale", seed, 0.9) | {"attacker_score": seed / 50} for seed in (0, 1)]
    page = report(tmp_path, [*scored, cell("median", "scale", 0, 0.9) | {"attacker_score": None}])
    at = page.rows.index(["Setup", "Attackers"])
    assert page.rows[at + 1] == ["fbs", "0.010 ± 0.127"]
    assert page.rows[at + 2] != ["median", "–"]


def test_cells_without_a_result_are_listed_even_when_none_finished(tmp_path):
    refused = {"status": "impossible", "error": "needs 11 clients"}
    page = report(tmp_path, [cell("bulyan", "none", seed, None) | refused for seed in (0, 1)])
    assert ["impossible", "2", "bulyan, no attack, seed=0", "needs 11 clients"] in page.rows


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("cells.jsonl", '"format": 1', '"format": 2', r"cells.jsonl.*format 2"),
        ("cells.jsonl", '"costs"', '"casts"', r"damaged: summary.costs"),
        ("cells.jsonl", '"c0"', '"c7"', r"a result that cells.jsonl lacks"),
    ],
)
def test_a_damaged_or_newer_file_is_named(tmp_path, name, old, new, cause):
    path = write_sweep(tmp_path, [cell("fbs", "none", 0, 0.9)]) / name
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=cause):
        write_report(tmp_path)


def test_each_metric_has_its_own_figures_and_tables_where_cells_have_it(tmp_path):
    cells = [
        cell(rule, attack, seed, 0.95) | {"macro_f1": f1 if seed else None, "recall.ill": 0.25}
        for rule, f1 in (("fbs", 0.5), ("oracle", 0.75))
        for attack in ("none", "scale")
        for seed in (0, 1)
    ]
    page = Parsed(write_report(write_sweep(tmp_path, cells)))
    assert page.trace("Macro F1 against bytes (scale)", "fbs")["y"] == [0.5]
    assert ["fbs", "-25.0 (1 run)", "-25.0 (1 run)", "-25.0"] in page.rows
    assert ["fbs, scale", "25.0 ± 0.0"] in page.rows
    assert "AUC" not in page.text


def test_a_sweep_without_test_rows_says_validation(tmp_path):
    cells = [cell("fbs", attack, 0, None) | {"validation_accuracy": 0.8} for attack in ("none", "scale")]
    page = Parsed(write_report(write_sweep(tmp_path, cells)))
    assert "Validation accuracy, %" in page.text and "test accuracy" not in page.text.lower()
    assert (
        page.figures["Accuracy against bytes (scale)"]["layout"]["yaxis"]["title"]["text"]
        == "validation accuracy"
    )
