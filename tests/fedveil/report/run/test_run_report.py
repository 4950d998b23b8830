import json
import subprocess
import sys

import pytest

import fedveil
from fedveil._report import units, write_report
from fedveil._report.run import planes
from fedveil_core.errors import InputError
from support.report_folders import PRIVACY, TAG, Parsed, round_record, three_rounds, write_run


def report(folder, records, **options):
    return Parsed(write_report(write_run(folder, records, **options)))


def test_a_real_run_gets_a_report_that_agrees_with_its_summary(tmp_path):
    settings = {"rounds": 2, "encryption.scheme": "none", "transport": "inprocess"}
    summary = fedveil.run("demo", out=tmp_path, overrides=settings | {"evaluation.baselines": False}).summary
    page = Parsed(tmp_path / "report.html")
    assert page.trace("Accuracy and validity by round", "accuracy")["y"][-1] == summary["test_accuracy"]
    assert ["all links", units.size(summary["bytes"]), units.size(summary["bytes"] / 2)] in page.rows
    assert summary["plaintext_twin"] is None and "paid nothing for them" in page.text
    cpu = sum(sum(bar["x"]) for bar in page.figures["CPU time by party and phase"]["data"])
    assert cpu == pytest.approx(summary["costs"]["total_cpu_seconds"])
    assert len(page.widgets["explorer"]["planes"]) == 2


def test_costs_are_summed_over_rounds_and_clients(tmp_path):
    page = report(tmp_path, three_rounds())
    assert ["training", "clients", "4.50 s", "4.50 s"] in [row[:4] for row in page.rows]
    assert ["waiting", "server", "0.000 s", "6.00 s"] in [row[:4] for row in page.rows]
    assert ["clients → server", "6.0 MB", "2.0 MB"] in page.rows


def test_each_missing_weight_has_its_status_and_reason(tmp_path):
    records = three_rounds()
    records[0]["clients"]["bob"] = {"status": "not-sampled", "weight": 0.0}
    records[1]["clients"]["bob"] = {"status": "dropped", "weight": 0.0, "reason": "too large"}
    page = report(tmp_path, records)
    assert "A low weight is not an accusation" in page.text
    assert ["bob", "25.0%", "50.0%", "1 of 2", "dropped: too large (1 round)"] in page.rows
    assert page.figures["Weights by client and round"]["data"][0]["z"][1] == [None, None, 0.5]
    assert page.trace("Weights by client and round", "dropped")["z"][1] == [None, 1, None]
    assert page.trace("Weights by client and round", "no weight")["z"][2] == [1, 1, 1]


def test_the_first_page_says_whom_the_run_trusts_and_first_order_planes_are_labelled(tmp_path):
    dp = {"mechanism": "update", "epsilon": 3.0, "noise_at": "keyholder"}
    config = {"encryption": {"scheme": "ckks", "keyholders": 2}, "dp": dp}
    summary = {"privacy": PRIVACY | {"noise_at": "keyholder"}}
    page = report(tmp_path, three_rounds(), config=config, summary=summary)
    overview = page.text[: page.text.index("By an estimate")]
    assert "ε holds only if one of the 2 key holders is honest" in overview
    assert page.widgets["explorer"]["planes"][0]["title"] == "Error plane to first order"
    assert "reputation is its running record" in page.text


@pytest.mark.parametrize("private", [True, False])
def test_epsilon_is_the_worst_honest_clients_and_comes_with_its_terms(tmp_path, private):
    records = three_rounds()
    for record in records:
        for name, rate in (("ann", 0.5), ("bob", 0.25), ("eve", 9)):
            record["clients"][name]["epsilon"] = rate * record["round"]
    page = report(tmp_path, records, summary={"privacy": PRIVACY | {"private": private}})
    [title] = [title for title in page.figures if title.startswith("ε by round")]
    assert page.trace(title, "spent")["y"] == [0.5, 1.0, 1.5]
    assert "ε = 1.5 at δ = 1e-05, for one row of a client's data" in page.text
    assert ("NOT PRIVATE" in page.text) == ("NOT PRIVATE" in title) == (not private)


def test_an_interrupted_run_shows_its_whole_rounds_and_its_planned_privacy(tmp_path):
    dp = {"mechanism": "update", "sigma": 8.0, "reproducible": True}
    records = three_rounds()[:2]
    for record in records:
        record["clients"]["ann"]["epsilon"] = record["clients"]["bob"]["epsilon"] = 1.0
    write_run(tmp_path, records, config={"dp": dp}, finished=False)
    with open(tmp_path / "rounds.jsonl", "a") as file:
        file.write('{"format": 1, "round": 3, "cli')
    page = Parsed(write_report(tmp_path))
    assert "not finished: 2 of 3 rounds" in page.text
    assert "NOT PRIVATE" in page.text
    assert "a client's whole data set" in page.text


def test_no_epsilon_is_claimed_when_a_client_reported_none(tmp_path):
    page = report(
        tmp_path, three_rounds(), config={"dp": {"mechanism": "update", "sigma": 8.0}}, finished=False
    )
    assert "ann, bob reported no ε" in page.text
    assert "ε =" not in page.text


def test_a_deployed_run_shows_validation_accuracy_and_its_summarys_epsilon(tmp_path):
    records = [record | {"test_accuracy": None, "validation_accuracy": 0.75} for record in three_rounds()]
    page = report(tmp_path, records, summary={"privacy": PRIVACY, "epsilon": 3.0})
    assert "Validation accuracy 75.0%" in " ".join(page.text.split())
    assert "ε = 3 at δ" in page.text


def test_a_run_that_stopped_before_its_first_round_still_gets_a_page(tmp_path):
    assert "not finished: 0 of 3 rounds" in report(tmp_path, [], finished=False).text


def test_a_deployed_run_claims_nothing_that_only_a_simulator_knows(tmp_path):
    records = three_rounds()
    for record in records:
        record["test_accuracy"] = None
        del record["validity"]
        for entry in record["clients"].values():
            entry["attacker"] = None
    page = report(tmp_path, records, config={"encryption": {"scheme": "ckks"}})
    assert "not measured" in page.text
    assert "ttacker" not in page.text
    assert not any("Accuracy" in title for title in page.figures)
    assert "all that the rule may ask, as no disclosure log says what it did" in page.text


@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"aggregation": {"rule": "median"}}, "planes.record = true"),
        ({"encryption": {}}, "a small model gets none"),
    ],
)
def test_a_run_without_planes_says_why(tmp_path, config, why):
    records = three_rounds()
    for record in records:
        del record["global"], record["counterfactual_distances"]
        for entry in record["clients"].values():
            del entry["error_point"], entry["counterfactual_point"]
    page = report(tmp_path, records, config=config)
    assert why in page.text
    assert "Error plane" not in page.figures


def test_sums_are_called_an_estimate(tmp_path):
    records = three_rounds()
    for record in records:
        del record["counterfactual_distances"]
    page = report(tmp_path, records, config={"planes": {"disclosure": "sums"}})
    assert "estimate from mean margins" in page.text
    assert "Sliced Wasserstein" not in page.text


def test_too_many_distances_are_thinned_but_the_last_round_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(planes, "_MOST_DISTANCES", 6)
    page = report(tmp_path, [round_record(number, ["a", "b", "c"]) for number in range(1, 7)])
    assert [each["round"] for each in page.widgets["explorer"]["distances"]] == [3, 6]
    assert "2 of the 6 distance matrices" in page.text


def test_users_text_makes_no_element_anywhere(tmp_path):
    change = {"column": TAG, "before": TAG, "after": 2.5}
    summary = {
        "counterfactual_examples": [{"from": TAG, "to": "ill", "valid": True, "changes": [change]}],
        "notes": [TAG],
        "warnings": [TAG],
    }
    records = three_rounds([TAG, "bob", "eve"])
    records[2]["kept"] = records[2]["clients"]["eve"]["reason"] = TAG
    page = report(tmp_path, records, summary=summary, config={"data": {"label": TAG}})
    assert not page.tags & {"img", "b"}
    assert [TAG, TAG, "2.5"] in page.rows
    assert "<" not in json.dumps([figure["data"][0].get("y") for figure in page.figures.values()])


def test_a_report_needs_no_torch(tmp_path):
    write_run(tmp_path, three_rounds())
    script = (
        "import pathlib, sys; from fedveil._report import write_report; "
        "write_report(pathlib.Path(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("rounds.jsonl", '"format": 1', '"format": 2', r"rounds.jsonl.*format 2.*Upgrade"),
        ("summary.json", '"format": 1', '"format": 2', r"summary.json has format 2"),
        ("config.toml", "format = 1", "format = 3", r"config.toml.*format 3"),
        ("config.toml", "rounds = 3", "rounds = ", r"config.toml"),
        ("rounds.jsonl", '"round": 2,', '"round": 2', r"rounds.jsonl, line 2, is damaged"),
        ("rounds.jsonl", '"round": 2,', '"round": 1,', r"record 2 is of round 1"),
        ("rounds.jsonl", '"weight": 0.5', '"weight": "half"', r"record 1, is damaged: clients.ann.weight"),
        ("rounds.jsonl", '"weight": 0.5', '"weight": NaN', r"clients.ann.weight"),
        ("rounds.jsonl", "[0, 1, 2]", "[0, 1]", r"a row and a column for each client"),
        ("rounds.jsonl", '"ann"', '"amy"', r"other clients"),
        ("summary.json", '"rounds_completed": 3', '"rounds_completed": 4', r"4 rounds.*holds 3"),
    ],
)
def test_a_damaged_or_newer_file_is_named(tmp_path, name, old, new, cause):
    path = write_run(tmp_path, three_rounds()) / name
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=cause):
        write_report(tmp_path)
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("name", "cause"), [(".", "holds no run"), ("absent", "does not exist"), ("file", "is not a folder")]
)
def test_anything_else_is_refused(tmp_path, name, cause):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=cause):
        write_report(tmp_path / name)
