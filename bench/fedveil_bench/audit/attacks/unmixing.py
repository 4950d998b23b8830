"""Separates a sum of single-record gradients of the quadratic model into the records, exactly.

With x̃ = (x, 1), the first layer's gradient is a sum of outer products δ·x̃ᵀ, so its rows span the records.
Within that span, the whole gradient is linear in the matrices M_c = Σᵢ e_ic·x̃ᵢx̃ᵢᵀ, where e_ic is record
i's error on class c. The records are the directions that diagonalise all of them at once.
With more than about ten records the M_c are underdetermined, and that is only a start for a search.
"""

import numpy as np
import scipy.linalg

from fedveil_core.arrays import Floats, Ints
from fedveil_core.seeds import seeded

_TRIES = 12
_MISFIT = 0.02
"""The share of the sum's norm that a solution may leave unexplained."""
_MOST_RECORDS = 24
_SEARCH_STEPS = 150
_SETTLED = 1e-3


def unmix(model: Floats, step: Floats, sizes: list[int], count: int) -> tuple[Floats, Ints] | None:
    """Return `count` records and their labels that explain `step`, or None if there are none to be found.

    `sizes` are those of the predictor's tensors, which come first in `model` and `step`.
    """
    first, second = _layers(step, sizes)
    _, strengths, directions = np.linalg.svd(first, full_matrices=False)
    unexplained = np.linalg.norm(strengths[count:])
    if count > min(_MOST_RECORDS, len(strengths)) or unexplained >= _MISFIT * np.linalg.norm(strengths):
        return None
    span = directions[:count]
    response = _response(model, sizes, span)
    observed = np.concatenate([(first @ span.T).ravel(), second.ravel()])
    moments = _solve_moments(response, observed)

    random, fits = seeded(0, "unmixing"), []
    for _ in range(_TRIES):
        left, right = np.tensordot(random.normal(size=(2, len(moments))), moments, 1)
        coordinates = np.linalg.eig(left @ np.linalg.pinv(right))[1].real.T
        fits.append((*_fit_errors(response, observed, coordinates), coordinates))
    misfit, errors, coordinates = min(fits, key=lambda fit: fit[0])
    if misfit > _SETTLED:
        misfit, errors, coordinates = _search(response, observed, errors, coordinates)
    records = coordinates @ span
    if misfit > _MISFIT or not records[:, -1].all():
        return None
    # A step goes against the gradient, so it raises the logit of the record's own class.
    return records[:, :-1] / records[:, -1:], errors.argmax(axis=1)


def _layers(vector: Floats, sizes: list[int]) -> list[Floats]:
    """Both weight matrices, each with its bias as a last column."""
    w1, b1, w2, b2 = np.split(vector, np.cumsum(sizes[:4]))[:4]
    return [np.column_stack([weights.reshape(len(bias), -1), bias]) for weights, bias in ((w1, b1), (w2, b2))]


def _response(model: Floats, sizes: list[int], span: Floats) -> Floats:
    """The linear map from M, of shape (classes, count, count), to the gradient: (numbers, *M.shape)."""
    first, second = _layers(model, sizes)
    one, classes, count = span[:, -1], len(second), len(span)
    # z + z²/4 = s² − 1 with s = 1 + z/2, which is linear in x̃ and is also the derivative.
    slopes = first @ span.T / 2 + one
    constant = np.outer(one, one)
    hidden = np.concatenate([np.einsum("ja,jb->jab", slopes, slopes) - constant, constant[None]])
    to_first = np.einsum("cj,ja,kb->jkcab", second[:, :-1], slopes, np.eye(count))
    to_second = np.einsum("kc,jab->kjcab", np.eye(classes), hidden)
    return np.concatenate([part.reshape(-1, classes, count, count) for part in (to_first, to_second)])


def _solve_moments(response: Floats, observed: Floats) -> Floats:
    """Least squares over symmetric matrices that add up to zero over the classes, as softmax errors do."""
    _, classes, count, _ = response.shape
    contrasts = scipy.linalg.null_space(np.ones((1, classes)))
    upper = np.triu_indices(count)
    design = contrasts.T @ (response + response.swapaxes(2, 3))[:, :, *upper]
    solution = scipy.linalg.lstsq(design.reshape(len(observed), -1), observed, lapack_driver="gelsy")[0]
    halves = np.zeros((classes, count, count))
    halves[:, *upper] = contrasts @ solution.reshape(classes - 1, -1)
    return halves + halves.swapaxes(1, 2)


def _fit_errors(response: Floats, observed: Floats, coordinates: Floats) -> tuple[float, Floats]:
    """The relative misfit of these records, and the (records, classes) errors that attain it."""
    design = np.tensordot(response, np.einsum("ia,ib->abi", coordinates, coordinates), 2)
    flat = design.reshape(len(observed), -1)
    errors = scipy.linalg.lstsq(flat, observed, lapack_driver="gelsy")[0]
    misfit = float(np.linalg.norm(flat @ errors - observed) / np.linalg.norm(observed))
    return misfit, errors.reshape(design.shape[1:]).T


def _search(
    response: Floats, observed: Floats, errors: Floats, coordinates: Floats
) -> tuple[float, Floats, Floats]:
    """Levenberg–Marquardt on the errors and the records together; return the misfit and both.

    SciPy's gives up on 20 records, which this one finds roughly.
    """
    numbers, classes, count, _ = response.shape
    scale = float(np.linalg.norm(observed))
    symmetric = (response + response.swapaxes(2, 3)).reshape(-1, count)

    def residual(point: Floats) -> Floats:
        e, a = point[:, :classes], point[:, classes:]
        moments = np.einsum("ic,ia,ib->cab", e, a, a)
        return response.reshape(numbers, -1) @ moments.ravel() - observed / scale

    def jacobian(point: Floats) -> Floats:
        e, a = point[:, :classes], point[:, classes:]
        turned = (a @ symmetric.T).reshape(count, numbers, classes, count)
        parts = np.einsum("inca,ia->nic", turned, a) / 2, np.einsum("inca,ic->nia", turned, e)
        return np.concatenate(parts, axis=2).reshape(numbers, -1)

    point, damping = np.hstack([errors / scale, coordinates]), 0.1
    miss, slope = residual(point), jacobian(point)
    for _ in range(_SEARCH_STEPS):
        curvature = slope.T @ slope
        curvature += damping * curvature.diagonal().mean() * np.eye(len(curvature))
        trial = point - np.linalg.solve(curvature, slope.T @ miss).reshape(point.shape)
        gain = 1 - np.linalg.norm(residual(trial)) / np.linalg.norm(miss)
        if gain > 0:
            point, damping = trial, max(damping / 3, 1e-12)
            miss, slope = residual(point), jacobian(point)
        else:
            damping *= 4
        if np.linalg.norm(miss) < _SETTLED and gain < 0.01:
            break
    return float(np.linalg.norm(miss)), point[:, :classes], point[:, classes:]
