"""What a user is told when their own rule or attack fails."""

import sys

import pytest

import fedveil
from fedveil_client.classification.trainer import ClassTrainer
from fedveil_server.backends.plain import PlainCohort

QUICK = {"rounds": 1, "clients": 3, "transport": "inprocess", "encryption.scheme": "none"} | {
    "aggregation.rule": "fedavg",
    "data.partition": "iid",
    "evaluation.baselines": False,
}
RULE = """import numpy as np
from fedveil import Decision, Rule
class Base(Rule):
    def decide(self, cohort): return Decision(cohort.samples)
class Mine(Base):
    {}
"""
ATTACK = """import dataclasses, torch
class Mine:
    def __init__(self, config, context): self.context, self.rows = context, context.rows
    def update(self, model, round_number): return model * 0
class Mine(Mine):
    {}
"""
DECIDE, STEP = "def decide(self, c): ", "def step(self, c, total): "
UPDATE = "def update(self, model, number): "


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(template, line, **keys):
        (tmp_path / "faulty.py").write_text(template.format(line))
        key = "aggregation.rule" if template is RULE else "attack.kind"
        return fedveil.run(QUICK | {key: "faulty:Mine"} | keys)

    yield run
    sys.modules.pop("faulty", None)


@pytest.mark.parametrize(
    ("template", "line", "cause"),
    [
        (RULE, "def __init__(self, config): config.nothing", "__init__(config) failed: AttributeError"),
        (RULE, "min_clients = property(lambda self: 1 / 0)", "min_clients failed: ZeroDivisionError"),
        (RULE, DECIDE + "return c.norms[7]", "decide(cohort) failed: IndexError"),
        (RULE, DECIDE + "return Decision.among([7], 3, reason='')", "decide(cohort) failed: IndexError"),
        (RULE, DECIDE + "return c.inner_products('a')", "decide(cohort) failed: ValueError"),
        (RULE, DECIDE + "return c.norms", "must return a fedveil.Decision"),
        (RULE, DECIDE + "return Decision([1, 1])", "3 finite weights that are not negative, and gave [1, 1]"),
        (RULE, DECIDE + "return Decision(-c.norms)", "3 finite weights that are not negative"),
        (RULE, DECIDE + "return Decision({'a': 1})", "3 finite weights"),
        (RULE, DECIDE + "return Decision(c.norms, scales=np.ones((3, 1)))", "of shape (3, 1)"),
        (RULE, DECIDE + "return Decision(c.norms, scores={'s': 1})", "3 numbers as the score 's'"),
        (RULE, DECIDE + "return Decision(c.norms, reasons='far')", "reasons as a dict"),
        (RULE, DECIDE + "return Decision(c.norms, statistic='median')", "no statistic, or one that"),
        (RULE, DECIDE + "self.state['n'] = c.norms; return Decision(c.norms)", "self.state to what JSON"),
        (RULE, STEP + "return {}['a']", "step(cohort, aggregate) failed: KeyError"),
        (RULE, STEP + "return total", "must return (step, a dict"),
        (RULE, STEP + "return total[:1], {}", "a finite step of shape"),
        (RULE, STEP + "return total * np.nan, {}", "a finite step of shape"),
        (ATTACK, "def __init__(self, *_): [][0]", "factory(config, context) failed: IndexError"),
        (ATTACK, UPDATE + "return model + 'a'", "update(model, round_number) failed"),
        (ATTACK, UPDATE + "pass", "and gave None"),
        (ATTACK, UPDATE + "return model[:2]", "of shape (2,)"),
        (ATTACK, UPDATE + "return {'w': 1}", "must return real numbers"),
        (ATTACK, UPDATE + "self.context.make_trainer((self.rows.x, self.rows.y))", "rows like context.rows"),
        (
            ATTACK,
            UPDATE + "self.context.make_trainer(self.rows).update(model[1:], 1)",
            "takes a model of shape",
        ),
    ],
)
def test_a_fault_is_told_with_its_cause_and_the_users_line(run, template, line, cause):
    with pytest.raises(fedveil.InputError) as caught:
        run(template, line)
    assert cause in str(caught.value)
    assert '= "faulty:Mine"' in str(caught.value) and "faulty.py, line 6" in str(caught.value)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("def __init__(self, config): pass", r"must call super\(\).__init__\(config\)"),
        ("def min_clients(self): return 2", "Put @property above it"),
        ("def decide(self): pass", "takes 1 positional argument but 2 were given"),
    ],
)
def test_a_rule_of_the_wrong_form_is_refused(run, line, advice):
    with pytest.raises(fedveil.InputError, match=advice):
        run(RULE, line)


def test_a_fault_in_another_process_keeps_the_users_line(run):
    with pytest.raises(fedveil.InputError, match=r"(?s)client-3: .*IndexError.*faulty.py, line 6"):
        run(ATTACK, UPDATE + "return [][0]", transport="grpc")


@pytest.mark.parametrize(
    ("template", "line", "owner", "method"),
    [
        (RULE, DECIDE + "c.squared_distances()", PlainCohort, "_squared_distances"),
        (ATTACK, "def __init__(self, _, c): c.make_trainer(c.rows.take([0]))", ClassTrainer, "__init__"),
    ],
)
def test_fedveils_own_fault_is_not_blamed_on_the_user(run, monkeypatch, template, line, owner, method):
    original = getattr(owner, method)

    def broken(self, *arguments, **options):
        if not arguments or len(arguments[1]) == 1:
            raise ZeroDivisionError
        original(self, *arguments, **options)

    monkeypatch.setattr(owner, method, broken)
    with pytest.raises(ZeroDivisionError):
        run(template, line)


def test_ctrl_c_in_a_rule_stays_what_it_is(run):
    with pytest.raises(KeyboardInterrupt):
        run(RULE, DECIDE + "raise KeyboardInterrupt")
