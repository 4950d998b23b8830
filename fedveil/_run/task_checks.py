"""Refuses, by name, what a run's task or its rows cannot give."""

from dataclasses import replace

import numpy as np

from fedveil._parties.assembly import Federation
from fedveil._run.metrics import task_metrics
from fedveil_client.attacks.kinds import NEEDS_CLASSES, NEEDS_VALIDATION
from fedveil_client.attacks.shuffling import require_targets_to_shuffle
from fedveil_core.config import Config, Needs
from fedveil_core.config.advice import as_toml, refuse_settings
from fedveil_core.config.data import GIVEN
from fedveil_core.config.plugins import is_reference
from fedveil_core.data.scenario import Scenario
from fedveil_core.errors import InputError
from fedveil_core.models.buffers import same_values
from fedveil_core.models.copies import named_tensors


def refuse_what_needs_classes(config: Config, needs: Needs) -> None:
    if config.classifies:
        return
    data, exact, weights = config.data, config.planes.evaluation == "exact", config.training.class_weights
    cures = {
        "aggregation.rule": (needs.exact or (needs.generator and not config.model.generator), 'Use "fbs"'),
        "attack.kind": (config.attackers and config.attack.kind in NEEDS_CLASSES, 'Use "shuffled-targets"'),
        "planes.evaluation": (exact and needs.planes, 'Use "first-order"'),
        "planes.disclosure": (config.planes.disclosure == "rows" and needs.planes, 'Use "sums"'),
        "data.validation": (data.synthetic_validation, "Give the server real rows"),
        "data.partition": (data.partition == "dirichlet", 'Use "cluster" or "iid"'),
        "training.class_weights": (weights not in (None, "none"), "Weigh rows in a loss"),
        "model.generator": (config.model.generator, "Remove it"),
        "repair.backdoor": (config.repair.backdoor, "Remove it"),
        "data.classes": (data.classes, "Remove it"),
        "data.uncovered_client": (data.uncovered_client, "Remove it"),
        "evaluation.baselines": (config.evaluation.baselines, "Remove it"),
        "evaluation.local_accuracy": (config.evaluation.local_accuracy, "Remove it"),
    }
    task = "this run has a loss of its own" if config.task == GIVEN else as_toml("task", config.task)
    refuse_settings(config, f"is for classification only, and {task}.\n", cures)


def check_rows(federation: Federation, scenario: Scenario) -> None:
    """The checks that need a simulation's rows."""
    config, task = federation.config, federation.task
    if not len(scenario.validation) and not config.data.synthetic_validation:
        refuse_what_reads_rows(config, federation.needs)
    if config.attackers and config.attack.kind == "shuffled-targets":
        require_targets_to_shuffle(federation.network(), scenario.clients[config.attacker_names[-1]])
    if task.functions.metrics and len(rows := scenario.held_out):
        # A mistake in it must not wait until all rounds are played. A few rows might lack what it needs.
        task_metrics(federation.network(), rows)


def refuse_what_reads_rows(config: Config, needs: Needs) -> None:
    rule = config.aggregation.rule
    other = 'choose a rule that reads none, such as "fedavg", "median" or "multi-krum"'
    other = "set uses_planes = False on its class" if is_reference(rule) else other
    cures = {
        "planes.record": (config.planes.record, "remove it"),
        "aggregation.rule": (needs.planes or rule == "fltrust", other),
        "attack.kind": (config.attackers and config.attack.kind in NEEDS_VALIDATION, 'use "orthogonal"'),
        "model.generator": (needs.generator, "remove it"),
        "repair.backdoor": (config.repair.backdoor, "remove it"),
        "evaluation.baselines": (config.evaluation.baselines, "remove it"),
    }
    refuse_settings(config, "reads the validation rows, and validation is None.\nGive some, or ", cures)


def refuse_private_start(federation: Federation) -> None:
    """For a model that is tried on a client's rows under DP. `federation` has it as the user gave it."""
    assert federation.task.trial is not None
    trials = (federation.task.trial.take(np.full(len(federation.task.trial), at)) for at in (0, 1))
    one, other = (
        named_tensors(replace(federation, task=replace(federation.task, trial=trial)).network())
        for trial in trials
    )
    if name := next((name for name in one if not same_values(one[name], other[name])), None):
        raise InputError(
            f'the model sets "{name}" from the first rows that it sees. Without validation or test rows '
            "those are a client's, and ε would not cover that.\nCall the model on public rows first."
        )
