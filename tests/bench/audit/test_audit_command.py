import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_digits
from typer.testing import CliRunner

from fedveil._cli import app
from fedveil._report.audit import write_audit_report
from fedveil._run.runner import experiment
from fedveil_bench.audit.settings import audit_config, protected
from fedveil_bench.audit.studies import (
    dishonest,
    keyholder,
    many_rounds,
    rule_inputs,
    single_record,
    statistic,
)
from fedveil_core.config import build_config, dump_config
from fedveil_core.errors import InputError
from fedveil_server.rules import needs_of
from support.browser import NOTHING_STICKS_OUT, chromium, opened
from support.report_folders import Parsed

PROTECTIONS = ["none", "ckks", "dp-sgd", "ckks+dp-sgd"]


def audit(*arguments):
    return CliRunner().invoke(app, ["audit", *map(str, arguments)], catch_exceptions=False)


def keep_only(patch, study, *variants):
    patch.setattr(study, "variants", {name: study.variants[name] for name in variants})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A small audit of a user's table, with real encryption and real noise."""
    folder, random = tmp_path_factory.mktemp("audit"), np.random.default_rng(100)
    rows = [[*(7_654_000 + random.normal(size=20)).round(3), f"kind{row % 2}"] for row in range(200)]
    lines = [[*(f"x{column}" for column in range(20)), "y"], *rows]
    (folder / "own.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    (folder / "own.toml").write_text(
        'seed = 100\nclients = 3\nrounds = 2\naggregation.rule = "median"\nmodel.hidden = 8\n'
        'data = { name = "table", path = "own.csv", label = "y", partition = "iid" }\n'
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(single_record, "_TRIALS", 6)
        keep_only(patch, keyholder.KeyHolderStudy, "rows", "first-order")
        smaller = {"rounds": 1}
        patch.setattr(keyholder.KeyHolderStudy, "federation", keyholder._FEDERATION | smaller)
        keep_only(patch, rule_inputs.RuleInputsStudy, "distances", "first-order")
        smaller = {"rounds": 1, "clients": 5}
        patch.setattr(rule_inputs.RuleInputsStudy, "federation", rule_inputs._FEDERATION | smaller)
        keep_only(patch, statistic.StatisticStudy, "median")
        patch.setattr(statistic.StatisticStudy, "federation", statistic._FEDERATION | {"rounds": 1})
        settings = {
            "default": dishonest.Setting(1, 0, ("one_upload", "varied")),
            "noise": dishonest.Setting(1, 0, ("canaries",), dishonest._NOISE),
        }
        patch.setattr(dishonest.DishonestServerStudy, "variants", settings)
        patch.setattr(dishonest, "_CANARIES", 4)
        patch.setattr(dishonest, "_CANARY_RUNS", 1)
        shown = audit(folder / "own.toml", "--set", "dp.epsilon=0.05", "--out", folder / "out")
    return folder / "out", json.loads((folder / "out" / "audit.json").read_text()), shown


def test_a_browser_draws_every_figure_of_the_page(finished):
    with chromium() as browser, opened(browser, finished[0] / "report.html") as (page, troubles):
        assert (
            page.locator(".chart:visible:has(.main-svg)").count()
            == page.locator(".chart:visible").count()
            > 0
        )
        assert page.evaluate(NOTHING_STICKS_OUT) and troubles == []


def test_each_attack_has_a_plain_number_for_each_protection(finished):
    _, result, _ = finished
    assert result["format"] == 2
    for figures in (result, result["baseline"]):
        for attack in ("reconstruction", "membership", "update_estimation"):
            assert list(figures[attack]) == PROTECTIONS
            assert all(type(value) is float and abs(value) <= 1 for value in figures[attack].values())


def test_the_attacks_work_without_protection_and_strong_noise_defeats_them(finished):
    _, result, _ = finished
    for attack, least in (("reconstruction", 0.99), ("membership", 0.75), ("update_estimation", 0.99)):
        assert result[attack]["none"] > least
        assert max(result[attack]["dp-sgd"], result[attack]["ckks+dp-sgd"]) < least
    assert result["privacy"]["epsilon"] == pytest.approx(0.05, rel=0.02)


def test_the_key_holder_finds_shared_rows_by_rows_and_has_no_rows_to_rank_to_first_order(finished):
    by_rows, first_order = finished[1]["keyholder"].values()
    assert by_rows["membership"]["interval"][0] > 0.5
    assert by_rows["numbers_per_client_and_round"] >= 192 * 10
    assert first_order["numbers_per_client_and_round"] == 0
    assert first_order["membership"]["value"] == 0.5


def test_what_the_key_holder_makes_of_norms_and_weights_is_in_the_terminal_and_the_report(finished):
    folder, result, shown = finished
    score = result["rule_inputs"]["first-order"]["likeness"]["keyholder"]
    assert re.search(rf"The key holder\n.*\nfirst-order +{score['value']:z.2f} \[", shown.stdout)
    assert f"{score['value']:z.2f} [{score['interval'][0]:z.2f}" in (folder / "report.html").read_text()


def test_each_auc_has_its_true_positive_rate_in_the_result_the_terminal_and_the_report(finished):
    folder, result, shown = finished
    auc = result["keyholder"]["rows"]["membership"]
    rate = auc["tpr_at_1_percent"]
    assert rate["non_members"] == 384
    assert re.search(rf"\nrows .* {auc['value']:.2f} \[.* {rate['value']:.1%}", shown.stdout)
    assert f"{rate['value']:.1%} [{rate['interval'][0]:.1%}" in (folder / "report.html").read_text()


def test_a_table_too_small_to_resolve_1_percent_gets_a_reason_and_no_rate(finished):
    folder, result, shown = finished
    assert result["details"]["membership"]["ckks"]["server"]["tpr_at_1_percent"] is None
    assert "too few to resolve 1%" in shown.stdout
    assert "too few to resolve 1%" in (folder / "report.html").read_text()


def test_distances_and_statistics_are_attacked_beside_their_baselines(finished):
    folder, result, shown = finished
    distances, median = result["rule_inputs"]["distances"], result["statistic"]["median"]
    assert distances["class_shares"]["plaintext"]["value"] > 0.8
    assert distances["update_estimation"]["plaintext"]["value"] == 1
    assert median["attribution"]["baseline"]["value"] == pytest.approx(1 / 5, abs=0.05)
    for estimates in (*distances.values(), *median.values()):
        assert all(
            f"{each['value']:z.2f} [" in (folder / "report.html").read_text() for each in estimates.values()
        )
        assert f"{estimates['baseline']['value']:z.2f}" in shown.stdout


def test_cheats_that_fail_and_cheats_that_work_are_in_the_terminal_and_the_report(finished):
    folder, result, shown = finished
    (default, noise), holder = result["dishonest_server"].values(), result["dishonest_holder"]["default"]
    assert max(abs(default["one_upload"]["value"]), abs(holder["questions"]["value"])) < 0.1
    assert min(default["varied"]["value"], holder["shift"]["value"]) > 0.5
    # dp-accounting gives σ = 0.600 for one Gaussian release of sensitivity 1 at ε = 8 and δ = 1e-5.
    assert noise["canaries"]["bound"] == pytest.approx(stats.norm.cdf(1 / (0.6 * 2**0.5)), abs=0.01)
    assert re.search(rf"\nOpen one upload +{default['one_upload']['value']:z.2f} \[.*refused", shown.stdout)
    page = Parsed(folder / "report.html")
    assert "fewer updates than encryption.min_cohort" in page.text and "earlier" not in page.text
    assert f"every attack to {noise['canaries']['bound']:.2f}" in page.text
    assert any(
        row[0] == "Shift the sum" and f"{holder['shift']['value']:.2f} [" in row[1] for row in page.rows
    )


def test_norms_that_differ_tell_the_server_whose_record_is_whose(finished):
    scores = finished[1]["details"]["reconstruction"]["ckks"]
    assert scores["unclipped"]["value"] > 0.99 > scores["baseline"]["value"]


@pytest.mark.parametrize("release", ["0.1.0", "531ea28"])
def test_a_stored_audit_shows_every_estimate_and_says_what_it_is_of(tmp_path, release):
    shutil.copy(Path(__file__).parents[2] / "release" / release / "audit" / "audit.json", tmp_path)
    page, found = Parsed(write_audit_report(tmp_path)), []
    json.loads((tmp_path / "audit.json").read_text(), object_hook=lambda each: found.append(each) or each)
    estimates = [each for each in found if "interval" in each and "non_members" not in each]
    assert estimates and all(
        f"{each['value']:z.2f} [{each['interval'][0]:z.2f}" in page.text for each in estimates
    )
    assert "of an earlier protocol" in page.text


def test_the_pictures_are_public_digits_and_exact_without_protection(finished):
    digits = finished[1]["digits"]
    assert all(image in load_digits().images.tolist() for image in digits["original"])
    assert np.abs(np.subtract(digits["reconstructed"]["none"], digits["original"])).max() <= 1


def test_nothing_of_a_users_table_is_written(finished):
    folder = finished[0]
    assert sorted(path.name for path in folder.iterdir()) == ["audit.json", "report.html"]
    assert not any(re.search(r"765[34]\d{3}\.\d|kind[01]", path.read_text()) for path in folder.iterdir())


def test_progress_goes_to_standard_error(finished):
    assert "many rounds, ckks" in finished[2].stderr
    assert "many rounds, ckks" not in finished[2].stdout


def test_the_report_draws_each_reconstruction_under_its_original(finished):
    folder, result, _ = finished
    page = (folder / "report.html").read_text()
    figures = map(json.loads, re.findall(r'<script type="application/json">(.*?)</script>', page))
    picture = next(f["data"][0]["z"] for f in figures if f["data"][0]["type"] == "heatmap")
    assert [row[9:17] for row in picture[:8]] == result["digits"]["original"][1]
    assert [row[9:17] for row in picture[27:35]] == result["digits"]["reconstructed"]["dp-sgd"][1]
    assert "no proof of privacy" in page


def test_a_damaged_result_is_named(finished, tmp_path):
    (tmp_path / "audit.json").write_text(json.dumps(finished[1] | {"details": {}}))
    with pytest.raises(InputError, match=r"audit\.json is damaged"):
        write_audit_report(tmp_path)


def test_a_folder_with_anything_in_it_is_left_alone(tmp_path):
    (tmp_path / "audit.json").write_text("mine")
    with pytest.raises(InputError, match="never overwrites"):
        audit("--out", tmp_path)
    assert (tmp_path / "audit.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["clients=4"], "at least 3 clients in a round"),
        (["dp.mechanism=update"], "with and without DP-SGD"),
        (["dp.noise_at=keyholder"], "Set dp.noise_at to client"),
        (["model.name=mlp", "aggregation.rule=fbs-paper"], "under ckks, where fbs-paper needs"),
        (["aggregation.rule=bulyan"], "bulyan"),
        (["model.hidden=16384"], "keeps every update in memory"),
        (["data.name=breast-cancer", "model={hidden=1,generator=false}", "aggregation.rule=fbs"], "35 param"),
        (["round=3"], 'Did you mean "rounds"'),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        audit("--out", tmp_path / "out", *(f"--set={setting}" for setting in settings))
    assert not (tmp_path / "out").exists()


def test_protections_are_what_their_names_say_whatever_the_config_had():
    file = {
        "encryption": {"scheme": "none"},
        "dp": {"mechanism": "dp-sgd", "sigma": 2.0, "reproducible": True},
    }
    configs = [protected(audit_config(file, {}), name) for name in PROTECTIONS]
    assert [(c.encrypted, c.dp.sigma) for c in configs] == [
        (False, None),
        (True, None),
        (False, 2),
        (True, 2),
    ]
    assert not any(config.dp.reproducible for config in configs)


@pytest.mark.parametrize("model", ["mlp", "quadratic"])
def test_the_planes_are_evaluated_in_the_same_way_under_every_protection(model):
    config = audit_config(None, {"model.name": model, "aggregation.rule": "fbs"})
    assert all(needs_of(protected(config, name)).first_order for name in PROTECTIONS)


def test_the_users_key_holders_are_those_of_the_studies_on_records_and_updates():
    config = audit_config(None, {"encryption.keyholders": 2, "aggregation.rule": "median"})
    many = many_rounds.ManyRoundsStudy(config, experiment=None)
    for study in (many, single_record.SingleRecordStudy(config, experiment=None)):
        assert len(protected(study.config, "ckks+dp-sgd").keyholder_names) == 2
    assert [many._shows_values(name) for name in PROTECTIONS] == [False, True, False, True]


def test_a_record_is_reconstructed_whatever_the_users_optimiser_and_class_weights(monkeypatch):
    monkeypatch.setattr(single_record, "_TRIALS", 4)
    keys = {"optimizer": "adamw", "weight_decay": 0.1, "class_weights": [1, 3]}
    config = audit_config(None, {"data.name": "breast-cancer", "training": keys})
    scores = single_record.SingleRecordStudy(config, experiment).measure("none")["reconstruction"]
    assert scores["server"]["value"] > 0.99


def test_the_stored_config_of_a_run_without_dp_can_be_audited():
    config = audit_config(tomllib.loads(dump_config(build_config())), {})
    assert (config.dp.mechanism, config.dp.epsilon) == ("dp-sgd", 8)
