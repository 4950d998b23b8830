import json

import numpy as np
import pytest

from fedveil_core.classification.axes import PlaneAxes
from fedveil_core.config import build_config
from fedveil_core.data.rows import Rows
from fedveil_core.planes.readouts import Outputs
from fedveil_server.backends.plain import PlainCohort
from fedveil_server.classification.validation import ClassValidation
from fedveil_server.round_context import RoundContext
from fedveil_server.rules import make_rule

EXACT = build_config({"planes.evaluation": "exact"})
LABELS = np.array([0, 1] * 8)
X = 2.0 * LABELS[:, None] - 1


class Toy(ClassValidation):
    """Sixteen rows at x = ±1, and a model of four numbers: slope, bias, an unused one, and the generator.

    The logit of class 1 is slope·x + bias, and a counterfactual is shifted by −generator·x. So from a
    model of zeros, any positive slope has a correction of 16/√16 = 4, and any bias one of 0.
    """

    classes, predictor_size = 2, 3
    left_out = np.zeros(2, bool)

    def __init__(self, generator=True, labels=LABELS):
        self.has_generator = generator
        self.axes = PlaneAxes(Rows(X, labels), 2, generator=generator)

    def moved(self, model, update):
        return model + update

    def after(self, model, step):
        return model + step, []

    def logits(self, model):
        return np.column_stack([np.zeros(len(X)), model[0] * X[:, 0] + model[1]])

    def outputs(self, model):
        return Outputs(self.logits(model), -model[3] * X if self.has_generator else None)


def update(slope=1.0, bias=0.0, unused=0.0, generator=1.0):
    return [slope, bias, unused, generator]


def cohort(updates, *, slope=0.0, names="abcdefg", samples=None, disclosure="rows", **toy):
    context = RoundContext(np.array([slope, 0, 0, 0]), Toy(**toy), disclosure)
    count = len(updates)
    return PlainCohort(names[:count], samples or [1] * count, np.array(updates, dtype=float), context)


def decide(rule, updates, rounds=1, **context):
    return [rule.decide(cohort(updates, **context)) for _ in range(rounds)][-1]


@pytest.fixture
def rule():
    return make_rule(EXACT)


HELPERS = [update()] * 4
QUARREL = [update(slope) for slope in (0.3, 0.2, 0.05, -0.05, -0.2, -0.3, 0)]


@pytest.mark.parametrize("disclosure", ["rows", "sums"])
def test_a_harmful_client_loses_its_weight_in_two_rounds(rule, disclosure):
    first = decide(rule, [*HELPERS, update(-1)], disclosure=disclosure)
    assert first.scores["correction"] == pytest.approx([4, 4, 4, 4, -4], abs=1e-3)
    assert first.weights == pytest.approx([1, 1, 1, 1, 1 + 0.2 * (-4 - 4 / 4 + 0.3)], abs=1e-3)
    assert not first.reasons
    second = decide(rule, [*HELPERS, update(-1)], disclosure=disclosure)
    assert second.weights.tolist() == second.generator_weights.tolist() == [1, 1, 1, 1, 0]
    assert list(second.reasons) == [4] and "validation loss" in second.reasons[4]


def test_a_client_that_mends_its_ways_is_trusted_again_but_not_after_one_good_round(rule):
    decide(rule, [*HELPERS, update(-1)], rounds=9)
    reputations = [decide(rule, [*HELPERS, update()]).scores["reputation"][4] for _ in range(4)]
    assert reputations == pytest.approx([-0.8, -0.6, -0.4, -0.2])
    assert decide(rule, [*HELPERS, update()], rounds=6).weights[4] == 1


def test_a_client_that_never_helps_while_the_others_do_fades(rule):
    idle = decide(rule, [*HELPERS, update(0, bias=1)], rounds=2).weights[4]
    assert idle == pytest.approx(1 + 2 * 0.2 * (0 - 4 / 4 + 0.3), abs=1e-3)


def test_long_updates_are_clipped_and_very_long_ones_have_no_weight(rule):
    decision = decide(rule, [*HELPERS, update(2, generator=2), update(4, generator=4)], samples=[2] * 6)
    assert decision.weights.tolist() == [2, 2, 2, 2, 2, 0]
    assert decision.scales[:5] == pytest.approx([1, 1, 1, 1, 1.5 / 2])
    assert "far longer" in decision.reasons[5]


def test_an_update_may_stay_long_while_the_others_shrink_but_not_jump(rule):
    small, large = update(0.1, generator=0), update(1, generator=0)
    decide(rule, [large] * 6, generator=False)
    steady = decide(rule, [*[small] * 5, large], rounds=5, generator=False)
    assert steady.weights.tolist() == [1] * 6 and steady.scales == pytest.approx([1] * 5 + [0.15])
    assert decide(rule, [*[small] * 4, large, large], generator=False).weights.tolist() == [1, 1, 1, 1, 0, 1]


def test_a_long_update_that_does_not_help_fades_where_a_short_one_does_not(rule):
    idle = [update(0, unused=length, generator=0) for length in (1, 1, 1, 0.5, 2)]
    weights = decide(rule, idle, rounds=2, generator=False).weights
    assert weights == pytest.approx([1, 1, 1, 1, 1 + 2 * 0.2 * (0 - 1 + 0.3)])


def test_with_a_rare_class_only_a_client_that_has_helped_keeps_a_long_update_whole(rule):
    def scales(updates):
        members = cohort(updates, generator=False)
        members.context.validation.has_rare_kind = True
        return rule.decide(members).scales

    short, helping, idle = update(0, unused=0.1, generator=0), update(1, generator=0), update(0, 0, 1, 0)
    scales([idle] * 3 + [helping, idle])
    assert scales([short] * 3 + [helping, idle]) == pytest.approx([1, 1, 1, 1, 0.15])


def test_a_huge_update_is_refused_when_it_is_one_of_two(rule):
    assert decide(rule, [update(), update(unused=1000)]).weights.tolist() == [1, 0]


def test_a_poisoned_generator_is_left_out_and_its_predictor_kept(rule):
    decision = decide(rule, [*HELPERS, update(generator=-1)])
    assert decision.weights.tolist() == [1] * 5
    assert decision.generator_weights.tolist() == [1, 1, 1, 1, 0]
    assert decision.reasons[4].startswith("generator only")


def test_plausible_counterfactuals_excuse_harm_that_is_usual_among_the_clients(rule):
    decision = decide(rule, QUARREL, rounds=6)
    assert decision.weights == pytest.approx([1] * 7) and not decision.warnings


def test_implausible_counterfactuals_excuse_nothing(rule):
    updates = [*QUARREL[:4], update(-0.2, generator=-1), *QUARREL[5:]]
    assert decide(rule, updates, rounds=2).weights == pytest.approx([1, 1, 1, 1, 0, 1, 1])


def test_without_a_generator_the_error_plane_decides_alone(rule):
    decision = decide(rule, QUARREL, rounds=2, generator=False)
    assert decision.weights == pytest.approx([1, 1, 1, 0, 0, 0, 1])
    assert decision.generator_weights is None
    assert sorted(decision.reasons) == [3, 4, 5]


def test_a_client_without_weight_gets_no_benefit_of_the_doubt(rule):
    decide(rule, [*HELPERS, update(-1)], rounds=2)
    assert decide(rule, QUARREL, rounds=5).weights[4] == 0


def test_shrinking_an_overconfident_model_earns_a_label_flipper_nothing(rule):
    # All but certain, and wrong on 6 rows of 16: a smaller slope lowers the cross-entropy.
    labels = np.where(np.arange(16) < 6, 1 - LABELS, LABELS)
    decision = decide(rule, [update(0, unused=1)] * 4 + [update(-1)], slope=20, labels=labels)
    assert decision.scores["correction"][4] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("generator", [True, False])
@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("same", [[0, 0, 0, 0], update()])
def test_identical_updates_keep_their_sample_weights(rule, same, count, generator):
    samples = list(range(3, 3 + count))
    decision = decide(rule, [same] * count, rounds=12, samples=samples, generator=generator)
    assert decision.weights.tolist() == samples
    assert decision.scales.tolist() == [1] * count
    assert not decision.reasons and not decision.warnings


def test_noise_of_the_size_that_encryption_adds_moves_no_weight(rule):
    for noise in 1e-5 * np.random.default_rng(0).normal(size=(20, 6, 4)):
        decision = decide(rule, noise)
        assert decision.weights.tolist() == decision.generator_weights.tolist() == [1] * 6


def test_reputations_follow_names_through_absence_and_a_checkpoint(rule):
    decide(rule, [*HELPERS, update(-1)], rounds=3)
    decide(rule, HELPERS, rounds=5)
    resumed = make_rule(EXACT)
    resumed.state = json.loads(json.dumps(rule.state, allow_nan=False))
    assert decide(resumed, HELPERS, names="ezab").weights.tolist() == [0, 1, 1, 1]


def test_a_class_with_few_validation_rows_is_warned_of(rule):
    warnings = decide(rule, HELPERS, labels=(np.arange(16) < 4).astype(int)).warnings
    assert len(warnings) == 1 and "1 of 2 classes" in warnings[0]


NOISY = np.where(np.arange(16) < 4, 1 - LABELS, LABELS)
BEST = np.log(3)
"""The slope is right on 12 of these rows, so the best one is log(12 / 4)."""


def play(rule, updates, **context):
    """One round, as the server plays it. Returns the decision, the step and its notes."""
    members = cohort(updates, **context)
    members.allow_inner_products(rule.uses_inner_products)
    decision = rule.decide(members)
    shares = decision.weights * decision.scales / decision.weights.sum()
    return decision, *rule.step(members, shares @ np.array(updates, dtype=float))


@pytest.mark.parametrize(("bias", "size"), [(0, 1), (0.5, 1), (1.6, 0.5), (50, 0.25)])
def test_the_step_is_halved_until_it_does_no_harm(rule, bias, size):
    _, step, notes = play(rule, [update(BEST, bias)] * 3, labels=NOISY)
    np.testing.assert_allclose(step, size * np.array(update(BEST, bias)))
    assert notes == {"size": size}


def test_a_setback_is_taken_whole_while_the_model_learns_and_cut_once_it_has_settled(rule):
    play(rule, [update(BEST)] * 3, labels=NOISY)
    sizes = [play(rule, [update(0.5)] * 3, slope=BEST, labels=NOISY)[2]["size"] for _ in range(30)]
    assert sizes[0] == 1 and sizes[-1] == 0.25


def test_a_client_that_helps_and_opposes_the_others_loses_its_weight(rule):
    # The others are at 78° to one another, and at 117° to the last.
    gram = np.full((5, 5), 0.2) + 0.8 * np.eye(5)
    gram[4, :4] = gram[:4, 4] = -0.45
    members = cohort(HELPERS + HELPERS[:1], generator=False)
    members.squared_distances = lambda: 2 * (2 - 2 * gram)
    decisions = []
    for _ in range(8):
        members.observed = None
        decisions.append(rule.decide(members))
    assert decisions[0].scores["agreement"] == pytest.approx(
        [0.1 * (3 * 0.2 - 0.45) / 4] * 4 + [-0.045], abs=1e-4
    )
    assert decisions[0].weights.tolist() == [1] * 5
    assert decisions[-1].weights.tolist() == [1, 1, 1, 1, 0] and "oppose" in decisions[-1].reasons[4]


@pytest.mark.parametrize("seed", range(20))
def test_liars_move_a_step_by_a_bounded_length_whatever_they_send(seed):
    """The guarantee of docs/reference/shields.md, over histories in which the liars build up any record."""
    random, rule = np.random.default_rng(seed), make_rule(EXACT)
    clients = int(random.integers(3, 8))
    liars = int(random.integers(1, (clients + 1) // 2))
    lies_about_rows = seed % 2
    for number in range(12):
        honest = random.normal(size=(clients - liars, 4)) * random.lognormal(size=(clients - liars, 1))
        honest /= 1 + number
        longest = np.linalg.norm(honest, axis=1).max()
        # They help, oppose or go anywhere, at lengths around the clip and far beyond it.
        way = [np.array(update()), -honest.mean(axis=0), random.normal(size=4)][random.integers(3)]
        lie = way / np.linalg.norm(way) * longest * random.choice([0, 0.5, 1.4, 2, 2.9, 1e6])
        samples = [10] * len(honest) + [10**6 if lies_about_rows else 10] * liars
        updates = [*honest, *[lie] * liars]
        decision, step, _ = play(rule, updates, samples=samples, slope=random.normal(), generator=False)
        assert np.linalg.norm(step) <= 1.5 * longest * (1 + 1e-9)
        shares = decision.weights * decision.scales / decision.weights.sum()
        their_part = np.linalg.norm(shares[-liars:].sum() * lie)
        assert their_part <= (6 if lies_about_rows else 3) * liars / clients * longest * (1 + 1e-9)


def test_no_row_count_weighs_more_than_twice_the_median(rule):
    assert decide(rule, HELPERS + HELPERS[:1], samples=[5, 10, 10, 15, 40]).weights.tolist() == [
        5,
        10,
        10,
        15,
        20,
    ]


def test_a_client_that_undoes_the_course_loses_its_weight_only_while_the_model_learns():
    def trust_after(slopes):
        rule = make_rule(EXACT)
        for slope in slopes:
            # The course is along the unused parameter, so no other test sees who opposes it.
            members = cohort(
                [update(1, unused=way, generator=0) for way in (1, 1, -1)], slope=slope, generator=False
            )
            object.__setattr__(members.context, "course", np.array([0, 0, 1.0, 0]))
            decision = rule.decide(members)
            rule.step(members, np.zeros(4))
        return decision.scores["trust"].tolist()

    assert trust_after(np.linspace(0, 1, 5)) == [1, 1, 0]
    assert trust_after(np.zeros(5)) == [1, 1, 1]


def test_a_step_that_would_overflow_the_model_is_not_taken(rule):
    with np.errstate(all="ignore"):
        rule.decide(members := cohort(HELPERS))
        assert rule.step(members, np.array(update(np.inf)))[1] == {"size": 0}
