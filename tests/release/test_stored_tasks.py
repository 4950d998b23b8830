"""A stored run of another task than classification opens today, and goes on where it was killed."""

import pytest

import fedveil
from support.stored import assert_holds, command, read_json, report_text

NEEDS = "regression"


def test_a_finished_regression_opens_whole(pinned, stored):
    summary = read_json(pinned / "regression" / "summary.json")
    assert_holds(fedveil.resume("regression").summary, summary)
    assert f"rmse {summary['metrics']['rmse']:.4g}" in report_text(stored / "regression")


@pytest.mark.parametrize("name", ["regression", "regression-interrupted"])
def test_a_regression_predicts_the_releases_values_in_the_tables_units(stored, expected, name):
    """The schema carries the target's scale, and the checkpoint the moments of the server's Adam."""
    fedveil.resume(name)
    found = [float(line) for line in command("predict", name, "visits.csv").splitlines()]
    assert found == pytest.approx([float(line) for line in expected["regression_predictions"]], abs=1e-2)
    assert len(set(found)) > 100
