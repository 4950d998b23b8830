import pytest

import fedveil
from fedveil._report import write_report
from fedveil._run.display import print_summary
from fedveil_core.storage.files import read_records
from support.report_folders import Parsed, round_record, three_rounds, write_run

QUICK = {"clients": 6, "encryption.scheme": "none", "transport": "inprocess", "evaluation.baselines": False}


def words(text):
    return " ".join(text.split())


def report(folder, records, **options):
    return Parsed(write_report(write_run(folder, records, **options)))


def run(folder, capsys, settings):
    """The summary of a run whose client-6 attacks, its page, and all that it printed."""
    summary = fedveil.run("demo", out=folder, overrides=QUICK | settings, progress=True).summary
    print_summary(folder)
    return summary, Parsed(folder / "report.html"), words(" ".join(capsys.readouterr()))


def test_only_rounds_with_an_attack_count_in_the_attackers_weight(tmp_path, capsys):
    settings = {"rounds": 5, "attack.start": 2, "attack.every": 2, "aggregation.rule": "fbs-paper"}
    summary, page, printed = run(tmp_path, capsys, settings)
    entries = [each["clients"]["client-6"] for each in read_records(tmp_path / "rounds.jsonl")]
    second, fourth = entries[1]["weight"], entries[3]["weight"]
    mean = (second + fourth) / 2
    assert summary["attacker_rounds"] == [2, 4] and summary["attacker_last_weight"] == fourth
    assert summary["attacker_weight_share"] == pytest.approx(mean)
    assert summary["scores"]["attackers"] == pytest.approx(
        sum(e["scores"]["shield"] for e in entries[1::2]) / 2
    )
    told = f"{fourth:.1%} in round 4, their last attack, {mean:.1%} on average over the 2 of 5 rounds"
    assert told in printed and told in words(page.text) and printed.count("attackers: not attacking") == 3
    assert page.trace("Attackers' weight by round", "weight")["y"] == [None, second, None, fourth, None]


def test_an_attacker_that_was_not_sampled_is_not_shown_as_caught(tmp_path, capsys):
    summary, page, printed = run(
        tmp_path, capsys, {"rounds": 2, "participation": 0.5, "aggregation.rule": "fedavg"}
    )
    weights = [each["clients"]["client-6"]["weight"] for each in read_records(tmp_path / "rounds.jsonl")]
    assert min(weights) == 0 < max(weights) == summary["attacker_weight_share"]
    assert "attackers: not sampled" in printed and "Sidelined" not in page.text
    assert page.trace("Attackers' weight by round", "weight")["y"] == [each or None for each in weights]


@pytest.mark.parametrize("rule", ["median", "trimmed-mean"])
def test_an_input_to_a_statistic_has_no_weight_to_show(tmp_path, capsys, rule):
    summary, page, printed = run(tmp_path, capsys, {"rounds": 1, "aggregation.rule": rule})
    assert summary["attacker_weight_share"] is summary["attacker_last_weight"] is None
    assert summary["attacker_statistic_rounds"] == 1
    assert "Attackers' weight not defined" in printed and "Attackers' weight not defined" in words(page.text)
    assert "16.7%" not in printed + page.text + str(page.figures) + str(page.widgets)


def test_a_statistic_that_leaves_nothing_out_has_weights(tmp_path, capsys):
    settings = {"rounds": 1, "aggregation.rule": "trimmed-mean", "aggregation.tolerate": 0}
    assert run(tmp_path, capsys, settings)[0]["attacker_weight_share"] == pytest.approx(1 / 6)


@pytest.mark.parametrize(
    ("weight", "told"), [(0, "0.0% in the last round"), (0.3, "in 1 of 3 rounds of attack")]
)
def test_in_an_older_log_the_rule_tells_of_a_statistic(tmp_path, weight, told):
    records = three_rounds()
    records[1]["clients"]["eve"]["weight"] = weight
    assert told in report(tmp_path, records, config={"aggregation": {"rule": "bulyan"}}).text


def test_a_client_that_was_never_sampled_has_no_mean_weight(tmp_path):
    records = three_rounds()
    for record in records:
        record["clients"]["eve"] = {"status": "not-sampled", "weight": 0.0, "attacker": True}
    page = report(tmp_path, records)
    assert "Attackers' weight no attack took place" in words(page.text)
    assert ["eve (attacker)", "not sampled", "not sampled", "0 of 0", ""] in page.rows


def test_the_overview_names_the_sidelined_clients_and_no_other(tmp_path):
    records = [round_record(number, ["once", "late", "tiny", "gone", "eve"]) for number in range(1, 9)]
    records[3]["clients"]["once"]["weight"] = 0
    for record in records:
        record["clients"]["tiny"].update(weight=0.001, scores={})
    for record in records[-3:]:
        record["clients"]["late"]["weight"] = 0.001
    records[-1]["clients"]["gone"].update(status="evicted", weight=0, reason="it forged an upload")
    assert (
        "Sidelined: late had little or no weight in 3 of 8 turns. gone was evicted: it forged an upload. "
        "eve (attacker) had little or no weight in 8 of 8 turns (its steps raise the validation error). A low"
    ) in report(tmp_path, records).text
