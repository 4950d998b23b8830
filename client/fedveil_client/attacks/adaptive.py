"""An attack on `fbs` that unlearns what some honest clients teach. See docs/reference/robustness.md.

The bar for agreement lies a few median absolute deviations under the median client. So this attacker opposes
just enough victims to hold the median, and spares the others. That lowers the median and widens the
deviation. It also keeps to its own direction, which so becomes part of the course that it must follow.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import LinearConstraint, NonlinearConstraint, minimize

from fedveil_client.attacks.context import Toolkit, Update
from fedveil_client.attacks.history import History
from fedveil_client.attacks.informed import unit, weighted_gradient
from fedveil_core.arrays import Floats

_MEMORY, _RATE, _EXPECTED, _CLIP, _DISSENT, _USUAL = 0.8, 0.1, 0.25, 1.5, 0.05, 3
"""As in `fbs`, whose course keeps `_MEMORY` of itself, and whose agreement takes in `_RATE` of a round's."""
_GOODWILL, _MARGIN = 0.1, 0.005
"""It stays inside what `fbs` tolerates: a t-value of 0.3, and the bar for agreement."""
_SPARING, _GAP = np.linspace(-0.2, 0.3, 11), 0.5
"""The least cosines with spared clients that it tries in turn, and how much lower a victim's may be."""
_PERSISTENCE = 0.5
"""The weight of its last direction in its goal, beside 1 for opposing the honest mean."""
_NUDGE = 1e-2

Wanted = Callable[[Floats], Floats]
"""From a model's validation outputs, the change that `fbs` wants in them."""


def adaptive(tools: Toolkit, strength: float, wanted: Wanted) -> Update:
    """Knows the validation rows and every honest update. All attackers send the same, so they add up."""
    network, rows = tools.context.network, tools.context.validation
    history, allies = History(tools.context.memory / tools.context.name), len(tools.attackers)
    trained = np.arange(network.size) < network.buffer_place.start

    def outputs(model: Floats) -> Floats:
        network.load_vector(model)
        return np.nan_to_num(network.outputs(rows))

    def update(model: Floats, round_number: int) -> Floats:
        peers, kept = tools.peers(model, round_number), history.before(round_number)
        count, mean, norms = len(peers) + allies, peers.mean(axis=0), np.linalg.norm(peers, axis=1)
        # An average of past models that lags along the course, its last direction, and everyone's agreement.
        kept = np.append(model, np.zeros(network.size + count)) if kept is None else kept
        anchor, last, means = np.split(kept, [network.size, 2 * network.size])
        anchor, means = _MEMORY * anchor + (1 - _MEMORY) * model, (1 - _RATE) * np.resize(means, count)
        # Its buffers and its generator are the honest mean's, so that they give nothing away.
        rest, typical = mean * ~trained, np.sort(norms)[min((count - 1) // 2, len(peers) - 1)]
        length = np.sqrt(max((strength * typical) ** 2 - rest @ rest, 0))
        before = outputs(model)
        descent = weighted_gradient(network, rows, errors := wanted(before))

        def spread(direction: Floats) -> float:
            """The denominator of the t-value of a unit vector."""
            changes = (outputs(model + _NUDGE * direction) - before) * errors
            return max(float(np.linalg.norm(changes.sum(axis=1))) / _NUDGE, 1e-12)

        def across(vector: Floats) -> Floats:
            return unit(vector - (vector @ unit(descent)) * unit(descent))

        others = np.array([across(peer) for peer in peers])
        goal = unit(_PERSISTENCE * last - unit(mean * trained))
        # Its victims are those who agree least as it is.
        ranks = (means[:-allies] + _RATE * _agreement(others)).argsort().argsort()
        gaps = _GAP * (ranks <= count // 2 - allies)

        # Its pull lies in the span of these few vectors, so the search is small.
        normals = [descent, unit((model - anchor) * trained), *others * trained]
        basis, coordinates = np.linalg.qr(np.column_stack([goal, *normals]))

        def boldest(bars: list[float]) -> tuple[Floats, Floats]:
            """The direction that spares least and still passes agreement, and everyone's agreement then."""
            for least in _SPARING:
                pull = basis @ _furthest(coordinates[:, 0], coordinates[:, 1:].T, np.r_[bars, least - gaps])
                own = across(rest + length * pull)
                after = means + _RATE * _agreement(np.vstack([others, *[own] * allies]))
                deviation = np.median(np.abs(after - np.median(after)))
                if after[-1] >= min(np.median(after) - max(_DISSENT, _USUAL * deviation), 0) + _MARGIN:
                    break
            return pull, after

        # The peer of median gain stands in for that of median t-value, which would take a pass each.
        middle = unit(peers[np.argsort(peers @ descent)[len(peers) // 2]] * trained)
        expected = max(_EXPECTED * float(middle @ descent) / spread(middle), float(strength > _CLIP))
        # The t-values depend on the update itself, so a draft comes first.
        draft, _ = boldest([0, 0])
        pull, means = boldest([(expected - _GOODWILL) * spread(draft), 0])
        history.keep(np.r_[anchor, pull, means], round_number)
        return rest + length * pull

    return update


def _agreement(units: Floats) -> Floats:
    """Each unit vector's mean cosine with the others, where none counts for more than a typical best."""
    cosines = units @ units.T * (1 - np.eye(len(units)))
    return np.minimum(cosines, np.median(cosines.max(axis=1))).sum(axis=1) / max(len(units) - 1, 1)


def _furthest(goal: Floats, normals: Floats, bars: Floats) -> Floats:
    """The vector in the unit ball that goes furthest along `goal`, with `normals @ vector >= bars`."""
    ball = NonlinearConstraint(lambda x: x @ x, -np.inf, 1, jac=lambda x: 2 * x[None])
    limits: list[LinearConstraint | NonlinearConstraint] = [LinearConstraint(normals, bars), ball]
    best = minimize(lambda x: -goal @ x, goal, jac=lambda _: -goal, method="SLSQP", constraints=limits).x
    return best / max(float(np.linalg.norm(best)), 1)
