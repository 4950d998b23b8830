"""The Disclosures page and the trust statement, for today's protocol and for stored runs of earlier ones."""

import json
import shutil
from pathlib import Path

import pytest

import fedveil
from fedveil._report import write_report
from fedveil_core.errors import InputError
from support.report_folders import Parsed, three_rounds, write_lines, write_run

STORED = Path(__file__).parents[3] / "release"
ENCRYPTED = {"encryption": {"scheme": "ckks"}}


def entry(kind, seen, released, *, number=1, version=2):
    numbers = {"keyholder": seen, "server": released}
    return {
        "format": version,
        "round": number,
        "attempt": 1,
        "kind": kind,
        "client": None,
        "numbers": numbers,
    }


def totals(page, kind):
    """For each table: the releases, and the numbers that the holder saw and that the server got."""
    return [row[1::2] for row in page.rows if row[0] == kind]


def test_a_real_run_with_two_holders(tmp_path):
    keys = {"rounds": 2, "transport": "inprocess", "evaluation.baselines": False, "model.generator": True}
    keys |= {"encryption.keyholders": 2, "encryption.workers": 0, "planes.evaluation": "first-order"}
    summary = fedveil.run("demo", out=tmp_path, overrides=keys).summary
    page, clients = Parsed(tmp_path / "report.html"), 8
    assert (
        "Disclosure log of keyholder-1 and keyholder-2" in page.text and "earlier protocol" not in page.text
    )
    # The predictor and the generator are opened apart, and are one release.
    assert totals(page, "aggregate") == [["2", str(2 * 2 * clients), f"{2 * summary['parameters']:,}"]]
    [[releases, seen, _]] = totals(page, "plane-products")
    assert (releases, seen) == (str(2 * clients), "–")
    [[_, holders]] = [row for row in page.rows if row[0] == "Key\xa0holders"]
    assert "the weights" in holders and "product" not in holders
    assert [row[0] for row in page.rows if "one process" in row[0]] == ["all parties, in one process"]


def test_holders_whose_logs_differ_or_are_missing_are_told_apart(tmp_path):
    write_run(tmp_path, three_rounds(), config={"encryption": {"scheme": "ckks", "keyholders": 3}})
    for number in (1, 2):
        (folder := tmp_path / "keyholders" / f"keyholder-{number}").mkdir(parents=True)
        write_lines(folder / "disclosures.jsonl", [entry("aggregate", 3, 9, number=n) for n in range(number)])
    page = Parsed(write_report(tmp_path))
    assert totals(page, "aggregate") == [["1", "3", "9"], ["2", "6", "18"]]
    assert "no entries of the disclosure log of keyholder-3" in page.text


def test_a_resumed_run_tells_of_both_protocols_and_counts_no_chunk_as_a_release(tmp_path):
    records = three_rounds()[:2]
    records[1]["protocol"] = 2
    write_run(tmp_path, records, config=ENCRYPTED | {"planes": {"evaluation": "first-order"}}, finished=False)
    log = [entry("aggregate", 0, 8192, version=1)] * 3 + [entry("aggregate", 3, 20_000, number=2)]
    write_lines(tmp_path / "disclosures.jsonl", log)
    page = Parsed(write_report(tmp_path))
    assert totals(page, "aggregate") == [["1", "–", "24,576"], ["1", "3", "20,000"]]
    before, after = page.text.split("In any later round:")
    assert "Up to round 1, the run had an earlier protocol" in before and "both follow the protocol" in before
    assert after.startswith(" Updates stay hidden if the server or the key holder is honest")
    assert ["random projections" in row[1] for row in page.rows if row[0] == "Server"] == [True, False]


@pytest.mark.parametrize("run", ["0.1.0/private", "531ea28/quadratic"])
def test_a_stored_run_claims_nothing_of_one_time_keys(tmp_path, run):
    page = Parsed(write_report(shutil.copytree(STORED / run, tmp_path / "run")))
    assert (
        "earlier protocol, under which updates stay hidden only if the server and the key holder" in page.text
    )
    assert "one-time key" not in page.text and "random projections" in page.text


def test_what_earlier_verifying_holders_saw_and_did_not_count_is_not_called_zero(tmp_path):
    page = Parsed(write_report(shutil.copytree(STORED / "531ea28/keyholder-noise", tmp_path / "run")))
    assert [seen for _, seen, _ in totals(page, "plane-products")] == ["not counted"]
    assert "Together the key holders could decrypt every update" in page.text


def test_a_finished_run_keeps_the_trust_statement_of_its_summary(tmp_path):
    write_run(tmp_path, three_rounds(), config=ENCRYPTED, summary={"trust": "Both were honest."})
    assert "Who must be honest: Both were honest." in Parsed(write_report(tmp_path)).text


def test_a_log_of_a_newer_release_is_refused(tmp_path):
    write_run(tmp_path, three_rounds(), config=ENCRYPTED)
    (tmp_path / "disclosures.jsonl").write_text(json.dumps(entry("aggregate", 1, 1, version=3)) + "\n")
    with pytest.raises(InputError, match=r"disclosures.jsonl.*format 3"):
        write_report(tmp_path)
