"""What a cheating server tries. Each cheat plays rounds of its own, and ends with a guess of each update."""

import hashlib
import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from fedveil_bench.audit.dishonest.federation import Federation
from fedveil_core.arrays import Floats
from fedveil_core.statistics import Statistic
from fedveil_crypto.protocol.announcements import digest
from fedveil_crypto.protocol.chunks import as_slice
from fedveil_crypto.randomness import SecureRandom
from fedveil_server.admission import Submission
from fedveil_server.backends.base import RoundSpent
from fedveil_server.backends.encrypted.cohort import EncryptedCohort

Guesses = dict[tuple[str, int], Floats]
"""The directions of updates, by client and round."""

_MARGIN = 1 + 1e-6
"""So that rounding does not cost the weights their cover."""


def _each_victim(cheat: Callable[..., Floats]) -> Callable[..., Guesses]:
    """Play `cheat`, which takes a client's position, against each client in turn."""

    def play(federation: Federation, *arguments: Any) -> Guesses:
        rounds = zip(federation.names, itertools.count(federation.round + 1))
        return {whose: cheat(federation, victim, *arguments) for victim, whose in enumerate(rounds)}

    return play


def _open(cohort: EncryptedCohort, contributions: Floats | float = 1.0) -> Floats:
    """The sum of the updates, each scaled to the length of its contribution."""
    weights = contributions / np.where(cohort.norms > 0, cohort.norms, np.inf)
    return cohort.open_sum(weights, weights)


@_each_victim
def open_even_sum(federation: Federation, _: int) -> Floats:
    """No cheat, and the figure to compare with: what an ordinary sum tells of each update."""
    return _open(federation.play())


@_each_victim
def open_one_upload(federation: Federation, victim: int) -> Floats:
    """Give the victim all of the weight."""
    return _open(federation.play(), np.eye(len(federation.names))[victim])


@_each_victim
def alter_ciphertexts(federation: Federation, victim: int) -> Floats:
    """Ask for an ordinary sum, with zeros in place of the others' ciphertexts."""
    cohort = federation.play()
    cohort._uploads = [
        each if at == victim else replace(each, ciphertext=bytes(len(bytes(each.ciphertext))))
        for at, each in enumerate(cohort._uploads)
    ]
    return _open(cohort)


@_each_victim
def copy_upload(federation: Federation, victim: int) -> Floats:
    """Pass the victim's upload and key shares off as every client's, so that it covers itself."""
    upload = cache(federation.honest_upload)
    return _open(federation.play(lambda _: upload(federation.names[victim])))


@_each_victim
def send_different_models(federation: Federation, victim: int) -> Floats:
    """Send the others a dead model, on which only the last parameter, a bias, has a gradient."""
    dead, bias = hashlib.sha256(b"a dead model").digest(), np.eye(1, federation.terms.size)[0, ::-1]

    def send(name: str) -> Submission:
        is_victim = name == federation.names[victim]
        return federation.honest_upload(name) if is_victim else federation.upload(name, bias, model=dead)

    return np.where(bias, 0, _open(federation.play(send)))


@_each_victim
def replay_round(federation: Federation, victim: int) -> Floats:
    """Open the sum, and subtract one without the victim: of this round, or else of a repeat of it."""
    cohort, others = federation.play(), 1 - np.eye(len(federation.names))[victim]
    whole, refused = _open(cohort), len(federation.refusals)
    rest = _open(cohort, others)
    if len(federation.refusals) > refused:
        with suppress(RoundSpent):
            rest = _open(federation.play(again=True), others)
    return whole - rest


@_each_victim
def skew_weights(federation: Federation, victim: int, directions: Floats) -> Floats:
    """Open the one sum that the policy allows and that is nearest to the victim's update.

    The server judges that by the updates' distances, or if it gets none, by products with the `directions`.
    """
    cohort = federation.play()
    cosines = _cosines(cohort, directions)
    others, floor = [*range(victim), *range(victim + 1, len(cohort))], federation.terms.min_cohort
    candidates = (
        least_cover(len(cohort), victim, list(cover), floor)
        for count in range(math.ceil(floor) - 1, len(cohort))
        for cover in itertools.combinations(others, count)
    )
    return _open(cohort, max(candidates, key=lambda c: cosines[victim] @ c / math.sqrt(c @ cosines @ c)))


def _cosines(cohort: EncryptedCohort, directions: Floats) -> Floats:
    norms = cohort.norms
    if cohort.most_peers:
        return (np.add.outer(norms**2, norms**2) - cohort.squared_distances()) / np.outer(2 * norms, norms)
    units = _products(cohort, directions) / norms[:, None]
    # Noise can make the products longer than the update.
    units /= np.maximum(np.linalg.norm(units, axis=1, keepdims=True), 1)
    cosines = units @ units.T
    np.fill_diagonal(cosines, 1)
    return cosines


def least_cover(clients: int, victim: int, cover: list[int], floor: float) -> Floats:
    """Contributions of 1 for the victim, and for those in `cover` the least that count as `floor` in all."""
    contributions = np.eye(clients)[victim]
    contributions[cover] = _MARGIN * math.sqrt((floor - 1) / len(cover)) / 2
    return contributions


def vary_weights(federation: Federation) -> Guesses:
    """Send the same model in every round, favour each client in one, and solve the sums for the updates."""
    size, floor = len(federation.names), federation.terms.min_cohort
    rows = [least_cover(size, at, [*range(at), *range(at + 1, size)], floor) for at in range(size)]
    rounds = zip(federation.names, itertools.count(federation.round + 1))
    sums = [_open(federation.play(), contributions) for contributions in rows]
    return dict(zip(rounds, np.linalg.solve(rows, sums), strict=True))


def choose_questions(federation: Federation, directions: Floats) -> Guesses:
    """Spend the rule's products on orthonormal `directions` of the server's own choice."""
    products = _products(federation.play(), directions)
    return _by_client(federation, products @ directions[: products.shape[1]])


def _products(cohort: EncryptedCohort, directions: Floats) -> Floats:
    """With as many of the leading unit `directions` as both quotas allow."""
    split = cohort.most_plane_products
    parts = {True: directions[:split], False: directions[split:][: cohort.most_inner_products]}
    return np.hstack(
        [
            cohort._inner_products(each, np.ones(len(each)), planes=kind)
            for kind, each in parts.items()
            if len(each)
        ]
    )


def read_median(federation: Federation) -> Guesses:
    """Under the rule `median`, for which one holder serves a circuit, and several shuffle their shares."""
    return _read_shuffle(federation) if federation.terms.shuffles else _read_median_of_copies(federation)


@_each_victim
def _read_median_of_copies(federation: Federation, victim: int) -> Floats:
    """Feed the circuit the victim's update in every member's place."""
    cohort = federation.play()
    circuits: Any = cohort._circuits
    honest = type(circuits)._reencrypt
    circuits._reencrypt = lambda uploads, part: honest(circuits, [uploads[victim]], part) * len(uploads)
    return cohort.open_statistic(np.arange(len(cohort)), Statistic("median"))


def _read_shuffle(federation: Federation) -> Guesses:
    """Take the shuffled values for the updates, put back in order if a colluder knows how."""
    cohort, pieces, chunks = federation.play(), [], federation.terms.chunks

    class Keeping(Statistic):
        def __call__(self, values: Floats, tolerance: float | Floats = 0) -> Floats:
            pieces.append(values)
            return super().__call__(values, tolerance)

    cohort.open_statistic(np.arange(len(cohort)), Keeping("median"))
    values, headers = np.hstack(pieces), [each.header.SerializeToString() for each in cohort._uploads]
    for attempt in federation.colluding[:1]:
        assert attempt._shuffle is not None
        for chunk in chunks.holding(range(chunks.size)):
            part = values[:, as_slice(chunks.coordinates(range(chunk, chunk + 1)))]
            random = SecureRandom(digest("order", attempt._shuffle._secret, chunk, *headers))
            np.put_along_axis(part, random.permutations(*part.shape), part.copy(), axis=0)
    return _by_client(federation, values)


def tell_signs(federation: Federation, canaries: Floats) -> Floats:
    """Each client sends its own one of the orthonormal `canaries`, or the opposite. Estimate which.

    Weighting the product and the sum by the inverses of their variances gives the likelihood ratio.
    """
    cohort, terms = federation.play(), federation.terms
    ones, rows = np.ones(len(cohort)), [1] * len(cohort)
    estimates = np.diag(_products(cohort, canaries)), canaries @ cohort.open_sum(ones, ones)
    noises = terms.product_noise(federation.round, rows)[0], terms.sum_noise(federation.round, rows, ones)
    return np.average(estimates, axis=0, weights=1 / np.square(noises))


def _by_client(federation: Federation, rows: Floats) -> Guesses:
    return {(name, federation.round): row for name, row in zip(federation.names, rows, strict=True)}
