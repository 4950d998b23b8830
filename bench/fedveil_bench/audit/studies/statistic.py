"""What the key holder can learn from a statistic's shuffled, stretched and shifted values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedveil_bench.audit.attacks.unshuffling import unshuffle
from fedveil_bench.audit.recording import GroundTruth
from fedveil_bench.audit.scoring import correlation, cosine, mean_score
from fedveil_bench.audit.studies import Study
from fedveil_bench.audit.views import HolderView
from fedveil_core.arrays import Floats
from fedveil_core.seeds import seeded

_BULYAN = {"aggregation.rule": "bulyan", "clients": 7}
_VARIANTS = {"median": ("ckks", {}), "bulyan": ("ckks", _BULYAN), "bulyan+dp-sgd": ("ckks+dp-sgd", _BULYAN)}
"""In each, five updates enter the statistic."""

_FEDERATION = {
    "clients": 5,
    "rounds": 4,
    "aggregation.rule": "median",
    "data.partition": "dirichlet",
    "model.generator": False,
}
_LEAST_SCORES = {"attribution": 0.0, "spread": -1.0, "update_estimation": -1.0}
_DISTINCT = 1e-4
"""Values closer than this, relative to a typical one, cannot be told apart when scoring."""


class StatisticStudy(Study):
    federation, variants = _FEDERATION, _VARIANTS

    def measure(self, variant: str) -> dict[str, Any]:
        run = self._record(variant)
        return score_statistics(run.holder, run.truth, self.config.seed)


def score_statistics(views: Mapping[int, HolderView], truth: GroundTruth, seed: int) -> dict[str, Any]:
    """Each round is one trial of the better guess. The baseline is that guess, with its values permuted."""
    random, attacked, permuted = seeded(seed, "audit", "statistic"), [], []
    for number, view in views.items():
        true = np.array([truth.updates[name][number] for name in view.members])
        true -= true.mean(axis=0)
        # Without planes, an upload has its parameters in order and its padding last.
        guesses = [each[:, : true.shape[1]] for each in unshuffle(view)]
        guessed = guesses[np.argmax([_share_attributed(each, true) for each in guesses])]
        attacked.append(_score(guessed, true))
        owners = random.permuted(guessed, axis=0)
        permuted.append(_score(owners, true) | {"spread": _spread(random.permutation(guessed, axis=1), true)})
    trials = {"keyholder": attacked, "baseline": permuted}
    return {
        attack: {who: mean_score([scores[attack] for scores in trials[who]], least) for who in trials}
        for attack, least in _LEAST_SCORES.items()
    }


def _score(guessed: Floats, true: Floats) -> dict[str, float]:
    """Both are (members, parameters) deviations from each parameter's mean."""
    return {
        "attribution": _share_attributed(guessed, true),
        "spread": _spread(guessed, true),
        "update_estimation": float(np.mean(list(map(cosine, guessed, true)))),
    }


def _spread(guessed: Floats, true: Floats) -> float:
    """How well the guess ranks the parameters by how far the members disagree on them."""
    return correlation(np.linalg.norm(guessed, axis=0), np.linalg.norm(true, axis=0))


def _share_attributed(guessed: Floats, true: Floats) -> float:
    """The share of values that went to the right member, over the coordinates that have no ties."""
    distinct = np.diff(np.sort(true, axis=0), axis=0).min(axis=0) > _DISTINCT * true.std()
    if not distinct.any():
        return 1 / len(true)
    guessed, true = guessed[:, distinct], true[:, distinct]
    # The guess has the true values up to a factor, whose sign shows in which end is the farther out.
    signs = np.sign((guessed**3).sum(axis=0) * (true**3).sum(axis=0))
    return float(np.mean(np.argsort(signs * guessed, axis=0) == np.argsort(true, axis=0)))
