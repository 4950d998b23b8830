import json
import warnings

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics as sk

import fedveil
from fedveil._classification.guessing import guessing_warning
from fedveil._classification.metrics import measure
from fedveil._parties.assembly import Federation
from fedveil._run.display import print_summary, showing_progress
from fedveil_core.config import Needs, build_config
from fedveil_core.data.rows import Rows, Task
from fedveil_core.data.scenario import Scenario
from fedveil_core.data.verbatim import Verbatim
from fedveil_core.storage.files import read_records
from support.rare_class import QUICK, linear_model, rows_of
from support.report_folders import Parsed


def draw(classes, labels, seed=0):
    """Rounded logits, so that there are ties."""
    random = np.random.default_rng(seed)
    y = random.choice(labels, 400, p=random.dirichlet(np.full(len(labels), 3)))
    return (random.normal(size=(400, classes)) + np.eye(classes)[y]).round(1 if classes > 2 else 0), y


@pytest.mark.parametrize(("classes", "labels"), [(2, [0, 1]), (5, range(5)), (4, [0, 1, 3])])
def test_the_metrics_are_scikit_learns(classes, labels):
    logits, y = draw(classes, list(labels))
    found, predicted = measure(logits, y, list("abcde"[:classes])), logits.argmax(axis=1)
    chances = softmax(logits, axis=1).round(12)
    with warnings.catch_warnings(action="ignore"):
        assert found["balanced_accuracy"] == pytest.approx(sk.balanced_accuracy_score(y, predicted))
    assert found["accuracy"] == sk.accuracy_score(y, predicted)
    assert found["macro_f1"] == pytest.approx(sk.f1_score(y, predicted, average="macro"))
    each = [sk.roc_auc_score(y == label, chances[:, label]) for label in labels]
    assert found["auc"] == pytest.approx(np.mean(each), abs=1e-4)
    recall = sk.recall_score(y, predicted, labels=range(classes), average=None, zero_division=np.nan)
    assert np.array(list(found["recall"].values()), float) == pytest.approx(recall, nan_ok=True)


def test_probabilities_that_round_to_one_keep_their_order():
    logits = np.array([[0, 100.0], [0, 90], [0, 80], [0, 85]])
    assert measure(logits, np.array([1, 1, 0, 0]), ["a", "b"])["auc"] == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_outputs_that_are_not_finite_have_no_auc(bad):
    found = measure(np.array([[bad, bad], [0, 1], [1, 0]]), np.array([1, 1, 0]), ["a", "b"])
    assert (found["auc"], found["recall"]) == (None, {"a": 1, "b": 0.5})


def deployed(keys=None):
    return Federation(build_config(keys or {}), Needs(), Task((1,), 2), simulated=False)


def test_one_class_alone_has_no_auc_and_proves_nothing():
    found = measure(np.array([[1.0, 0], [0, 1]]), np.array([0, 0]), ["a", "b"])
    assert (found["auc"], found["balanced_accuracy"], found["recall"]["b"]) == (None, 0.5, None)
    assert "all test rows are of one class" in guessing_warning(found | {"measured_on": "test"}, deployed())


def warning_for(found, false_alarms, negatives=3800, **keys):
    """For a model that finds so many of 200 positives."""
    y = np.repeat([1, 0], [200, negatives])
    predicted = np.repeat([1, 0, 1, 0], [found, 200 - found, false_alarms, negatives - false_alarms])
    metrics = measure(np.eye(2)[predicted], y, ["well", "ill"]) | {"measured_on": "test"}
    return guessing_warning(metrics, deployed(keys))


@pytest.mark.parametrize(("found", "false_alarms"), [(3, 7), (0, 0), (3, 0), (20, 10), (200, 3800)])
def test_a_model_near_the_commonest_class_is_warned_of(found, false_alarms):
    warning = warning_for(found, false_alarms)
    assert "commonest class, which is right on 95.0% of the test rows" in warning
    assert 'training.class_weights = "balanced"' in warning


@pytest.mark.parametrize(("found", "false_alarms"), [(180, 400), (130, 1100), (30, 2)])
def test_a_model_that_finds_the_rare_class_is_not_even_if_it_is_less_often_right(found, false_alarms):
    assert warning_for(found, false_alarms) is None


def test_class_weights_are_not_advised_if_they_are_set_or_the_classes_are_even():
    assert "a list" in warning_for(3, 7, training={"class_weights": "balanced"})
    assert "class_weights" not in warning_for(3, 1, negatives=200)


@pytest.mark.parametrize("negatives", [200, 3800])
@pytest.mark.parametrize(("amount", "advice"), [("epsilon", "Raise dp.epsilon"), ("sigma", "Lower dp.sigma")])
def test_under_dp_the_advice_is_less_noise(negatives, amount, advice):
    warning = warning_for(3, 1, negatives, dp={"mechanism": "dp-sgd", amount: 1})
    assert advice in warning and "rounds" not in warning and "class_weights" not in warning


@pytest.mark.parametrize(
    ("change", "changed", "advice"),
    [
        (lambda x: 30 * x + 500, ["Graz"], "the rows of Graz and the validation rows are in different units"),
        (lambda x: x / 1000, ["test"], "the test rows and the validation rows are in different units"),
        (lambda x: x + 3000, ["Oslo", "Graz", "validation", "test"], "Scale every party's alike"),
        (lambda x: x, [], "Raise rounds"),
    ],
)
def test_wrong_units_are_named_as_the_cause_of_guessing(change, changed, advice):
    parts = {}
    for seed, name in enumerate(["Oslo", "Graz", "validation", "test"]):
        x, y = rows_of([50, 50], seed, gap=1.0)
        parts[name] = Rows(change(x) if name in changed else x, y)
    validation, test = parts.pop("validation"), parts.pop("test")
    schema = Verbatim(["a", "b"], x.shape[1:], "float32")
    scenario = Scenario.of_sites(schema, parts, validation, test, attackers=0)
    metrics = measure(np.zeros((100, 2)), y, ["a", "b"]) | {"measured_on": "test"}
    warning = guessing_warning(metrics, Federation(build_config(), Needs(), scenario.task), scenario)
    assert advice in warning and ("rounds" in warning) == (not changed)


def simulate(folder, config=None, test=None, train=None):
    clients = {name: rows_of([380, 20], seed, gap=1.0) for seed, name in enumerate(["Oslo", "Graz", "Lyon"])}
    keys = QUICK | {"rounds": 5, "aggregation.rule": "fedavg"} | (config or {})
    validation = rows_of([570, 30], 8, gap=1.0)
    return fedveil.simulate(linear_model(2), clients, validation, test, config=keys, out=folder, train=train)


def test_the_warning_reaches_every_output_and_following_its_advice_ends_it(tmp_path, capsys, monkeypatch):
    x, y = test = rows_of([1900, 100], 9, gap=1.0)
    plain = simulate(tmp_path / "plain", test=test)
    [warning] = plain.summary["warnings"]
    monkeypatch.setenv("COLUMNS", "400")
    print_summary(plain.folder)
    assert warning in capsys.readouterr().out and warning in Parsed(plain.folder / "report.html").text

    weighted = simulate(tmp_path / "weighted", {"training.class_weights": "balanced"}, test)
    metrics, logits = weighted.summary["metrics"], weighted.model(torch.tensor(x)).detach().numpy()
    assert weighted.summary["warnings"] == [] and metrics["recall"]["1"] > 0.5
    assert metrics["accuracy"] == weighted.summary["test_accuracy"] and metrics["measured_on"] == "test"
    assert metrics["auc"] == pytest.approx(sk.roc_auc_score(y, logits[:, 1] - logits[:, 0]), abs=1e-5)


def test_without_test_rows_no_figure_is_called_a_test_figure(tmp_path, capsys):
    result = simulate(tmp_path, {"evaluation.baselines": True})
    metrics = result.summary["metrics"]
    assert (metrics["measured_on"], metrics["rows"]) == ("validation", {"0": 570, "1": 30})
    last = read_records(tmp_path / "rounds.jsonl")[-1]
    assert last["validation_balanced_accuracy"] == pytest.approx(metrics["balanced_accuracy"], abs=1e-6)
    print_summary(result.folder)
    page = Parsed(tmp_path / "report.html")
    assert ["1", "30", f"{metrics['recall']['1']:.1%}"] in page.rows
    for text in (capsys.readouterr().out, page.text):
        assert "Validation accuracy" in text and f"{metrics['balanced_accuracy']:.1%}" in text
        assert not any(f"test {word}" in text.lower() for word in ("accuracy", "metrics", "results"))


def test_users_text_cannot_steer_the_terminal(tmp_path, capsys):
    folder = tmp_path / "\x1b[2Jrun"
    summary = simulate(folder, {"rounds": 1}).summary
    summary["metrics"] |= {"recall": {"\x1b[2Jill": 0.5, "well": 1.0}, "[bold]own": 1.0}
    summary |= {"warnings": ["\x1b[2Jwarned"], "notes": ["\x1b[2Jnoted"]}
    (folder / "summary.json").write_text(json.dumps(summary))
    with showing_progress(build_config(), folder, enabled=True):
        print_summary(folder)
    out, err = capsys.readouterr()
    assert "of class \\x1b[2Jill" in out and "[bold]own" in out and "\\x1b[2Jrun" in err
    assert all(f"\\x1b[2J{word}" in out for word in ("warned", "noted", "run")) and "\x1b" not in out + err


def test_keys_that_a_train_hook_ignores_are_not_advised(tmp_path):
    def nudge(model, x, y):
        model.bias.data[0] += 5

    with pytest.warns(RuntimeWarning, match="make your train hook change the model"):
        idle = simulate(tmp_path / "idle", {"rounds": 1}, train=lambda model, x, y: None)
    guessing = simulate(tmp_path / "guessing", {"rounds": 1}, train=nudge)
    for [warning] in (idle.summary["warnings"], guessing.summary["warnings"]):
        assert "train hook" in warning and "training." not in warning
