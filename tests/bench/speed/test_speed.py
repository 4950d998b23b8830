import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from fedveil._cli import app
from fedveil._run.runner import experiment
from fedveil_bench.speed import keyholders, overhead
from fedveil_bench.speed.runs import Run, checked_error, play
from fedveil_bench.speed.tenseal_average import bare_averages
from fedveil_core.errors import FedveilError, InputError


@pytest.mark.parametrize("found", [0.1, np.nan])
def test_a_wrong_answer_fails_the_benchmark(found):
    with pytest.raises(FedveilError, match="the peer is off by"):
        checked_error("the peer", np.array([found]), np.zeros(1), 1e-3)


def test_a_task_resumes_and_a_diverged_run_is_null_in_json(tmp_path, monkeypatch):
    losses = {"oracle": 1.0, "fbs": 1.5, "fedavg": 3.0}

    def simulate(config, **_):
        rule = config["aggregation.rule"]
        diverged = rule == "fedavg" and config.get("attack.kind") == "inverted-gradient"
        metrics = dict.fromkeys(("loss", "r2"), None if diverged else losses[rule])
        return SimpleNamespace(summary={"metrics": metrics, "attacker_weight_share": 0.1})

    for stand_in in (simulate, pytest.fail):
        monkeypatch.setattr("fedveil._run.simulate.simulate", stand_in)
        arguments = ["bench", "tasks", "--out", str(tmp_path), "--only", "regression", "--json"]
        shown = CliRunner().invoke(app, arguments).stdout
        result = json.loads(shown, parse_constant=pytest.fail)["regression"]
        assert result["shuffled-targets"]["loss"]["recovered"] == 0.75
        assert result["inverted-gradient"]["loss"]["fedavg"] is None


def test_an_unknown_task_is_refused_before_anything_is_written(tmp_path):
    arguments = ["bench", "tasks", "--out", str(tmp_path / "out"), "--only", "regresion"]
    with pytest.raises(InputError, match="--only takes regression"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert not (tmp_path / "out").exists()


def test_tenseals_uploads_are_as_small_as_its_parameters_allow():
    result = bare_averages(np.random.default_rng(0).normal(0, 0.01, (3, 9000)))
    # Two ciphertexts of two polynomials each, of which a shared key replaces one by a seed.
    assert result["tenseal"]["upload_bytes"] == pytest.approx(4 * 8192 * 8, rel=0.05)
    assert result["tenseal_shared_key"]["upload_bytes"] == pytest.approx(2 * 8192 * 8, rel=0.05)


def test_a_run_with_a_missing_client_is_refused():
    def lossy(config, folder, *rest):
        experiment(config, folder, *rest)
        log = folder / "rounds.jsonl"
        log.write_text(log.read_text().replace('"ok"', '"absent"', 1))

    with pytest.raises(FedveilError, match="was not admitted"):
        play(lossy, {"clients": 3, "encryption.scheme": "none"})


def test_a_rounds_costs_count_all_parties_and_leave_out_the_first_round():
    def record(seconds):
        cpu = {"server": {"planes": seconds, "keys": 1}, "keyholder": {"keys": 2}}
        return {"cpu_seconds": cpu, "bytes": {"up": 3e6, "down": seconds * 1e6}, "expansion": 4}

    assert Run([record(100), record(4), record(6)], np.zeros(1)).costs() == {
        "seconds": 8,
        "megabytes": 8,
        "upload_over_model": 4,
        "phase_seconds": {"planes": 5, "keys": 3},
    }


def test_a_tiny_step_that_is_off_by_a_hundredth_is_not_its_twins():
    twin = Run([{"clients": {"a": {"norm": 1, "weight": 1, "scores": {}}}}], np.full(3, 1e-6))
    with pytest.raises(FedveilError, match="the step is off by"):
        replace(twin, first_step=1.01 * twin.first_step).errors(twin)


def test_the_overhead_is_that_of_a_checked_round():
    small = {"clients": 4, "data.name": "digits", "model": {"name": "mlp", "hidden": 120}}
    result = overhead.against_bare_average(experiment, small)
    assert result["parameters"] == 9010 and 0 < result["step_error"] < 1e-4
    # The model goes to each client, and an update comes back, as float32.
    assert result["plaintext"]["megabytes"] == pytest.approx(4 * 2 * 4 * 9010 / 1e6, rel=0.02)
    assert result["over_plaintext"]["traffic"] > 2
    assert result["cpu_over"].keys() == {"tenseal", "tenseal_shared_key"}


def test_the_large_model_has_the_chosen_size_and_agrees_with_its_twin():
    arguments = ["bench", "large-model", "--parameters", "20000", "--clients", "3", "--json"]
    result = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert result["name"] == "large-model"
    assert 20_000 <= result["parameters"] < 20_200 and result["clients"] == 3
    assert 0 < result["step_error"] < 1e-4


def test_more_holders_give_the_twins_model_for_more_traffic():
    holders = {"two": {"keyholders": 2}, "verifying": {"verify": True}}
    result = keyholders.compare(experiment, {"clients": 4}, holders)
    assert all(0 < result[side]["step_error"] < 1e-4 for side in ("one", *holders))
    assert 1 < result["two"]["over_one"]["traffic"] < 2
