from dataclasses import replace

import numpy as np
import pytest

from fedveil._run.runner import experiment
from fedveil_bench.audit.attacks.reconstruction import Reconstructor
from fedveil_bench.audit.recording import record
from fedveil_bench.audit.settings import audit_config, protected
from fedveil_core.data.scenario import load_scenario

KEYS = {"seed": 100, "clients": 3, "participation": 1.0, "rounds": 2, "data.features": "raw"}
CONFIG = audit_config(
    None, KEYS | {"training.steps": 1, "training.clip": 1e6, "training.server_momentum": 0.5}
)


@pytest.fixture(scope="module")
def scenario():
    digits = load_scenario(CONFIG)
    return replace(digits, clients={name: rows.take(np.arange(1)) for name, rows in digits.clients.items()})


@pytest.fixture(scope="module")
def encrypted(scenario):
    """The norms differ, so the default cover would level the weights."""
    return record(experiment, protected(CONFIG, "ckks", {"encryption.min_cohort": 2}), scenario)


def test_in_the_clear_the_server_has_each_update(scenario):
    run = record(experiment, protected(CONFIG, "none"), scenario)
    assert len(run.server.mixtures) == 6
    for mixture in run.server.mixtures:
        (name,) = mixture.weights
        np.testing.assert_allclose(mixture.value, run.truth.updates[name][mixture.round], atol=1e-7)


@pytest.mark.parametrize("party", ["server", "baseline"])
def test_under_encryption_a_view_has_only_each_rounds_sum_without_the_momentum(encrypted, party):
    mixtures = getattr(encrypted, party).mixtures
    assert [mixture.round for mixture in mixtures] == [1, 2]
    for mixture in mixtures:
        mean = np.mean([updates[mixture.round] for updates in encrypted.truth.updates.values()], axis=0)
        np.testing.assert_allclose(mixture.value, mean, atol=1e-4)


def test_both_parties_have_each_updates_norm_and_the_holder_the_weights_and_no_more(encrypted):
    for mixture in encrypted.server.mixtures:
        norms = {name: np.linalg.norm(each[mixture.round]) for name, each in encrypted.truth.updates.items()}
        holder = encrypted.holder[mixture.round]
        assert mixture.norms == holder.norms == pytest.approx(norms, rel=1e-6)
        shares = {name: weight / sum(holder.weights.values()) for name, weight in holder.weights.items()}
        assert shares == pytest.approx({name: norms[name] / sum(norms.values()) for name in norms}, rel=1e-5)
        assert not holder.planes and not holder.blinded


def test_only_the_norms_tell_whose_record_is_whose(encrypted, scenario):
    server, baseline = (
        Reconstructor(view).guess(view.mixtures[0]) for view in (encrypted.server, encrypted.baseline)
    )
    for name, rows in scenario.clients.items():
        assert np.linalg.norm(server[name] - rows.x.ravel()) < 1
        assert np.linalg.norm(baseline[name] - rows.x.ravel()) > 1


def test_equal_norms_tell_no_more_than_the_models(encrypted):
    first = encrypted.server.mixtures[0]
    view = replace(encrypted.server, mixtures=[replace(first, norms=dict.fromkeys(first.norms, 0.25))])
    server, baseline = (Reconstructor(each).guess(each.mixtures[0]) for each in (view, encrypted.baseline))
    for name in view.mixtures[0].weights:
        np.testing.assert_allclose(server[name], baseline[name], atol=0.01)


@pytest.mark.parametrize("holders", [{}, {"encryption.keyholders": 2, "encryption.verify": True}])
def test_the_server_has_distances_and_products_with_any_holders(scenario, holders):
    keys = {"rounds": 1, "aggregation.rule": "rfa", "planes.record": True}
    run = record(experiment, protected(CONFIG, "ckks", keys, holders), scenario)
    inputs = run.server.rule_inputs[1]
    updates = np.array([run.truth.updates[name][1] for name in inputs.clients])
    np.testing.assert_allclose(inputs.inner_products(), updates @ updates.T, atol=1e-4)
    np.testing.assert_allclose(inputs.products, updates @ inputs.vectors.T, atol=1e-4)
    assert np.abs(inputs.products).max() > 1e-3 and not run.holder[1].planes


@pytest.mark.parametrize("rule", ["fltrust", "centred-clipping"])
def test_the_server_knows_by_what_factors_its_rule_took_the_updates(scenario, rule):
    keys = {"aggregation.rule": rule, "encryption.min_cohort": 1}
    run = record(experiment, protected(CONFIG, "ckks", keys), scenario)
    assert any(abs(sum(mixture.weights.values()) - 1) > 0.01 for mixture in run.server.mixtures)
    for mixture in run.server.mixtures:
        total = sum(share * run.truth.updates[name][mixture.round] for name, share in mixture.weights.items())
        np.testing.assert_allclose(mixture.value, total, atol=1e-4)


def test_the_audits_own_training_follows_the_runs_schedule(scenario):
    run = record(experiment, protected(CONFIG, "none", {"training.schedule": "cosine"}), scenario)
    for name, updates in run.truth.updates.items():
        trainer = run.server.setup.trainer(scenario.clients[name], name, CONFIG.seed)
        np.testing.assert_allclose(trainer.update(run.truth.models[2], 2), updates[2], atol=1e-6)
