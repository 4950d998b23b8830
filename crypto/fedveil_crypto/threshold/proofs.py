"""Zero-knowledge proofs that one knows small secrets which a linear map takes to given polynomials.

This is Lyubashevsky's Fiat–Shamir with aborts. The challenges are powers of X, since twice the inverse of a
difference of two such powers is small. One proof covers many chunks, at the price of one.
"""

import hashlib
import hmac
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_crypto.randomness import SecureRandom
from fedveil_crypto.threshold import noise, ring
from fedveil_crypto.threshold.ring import N

REPEATS = 9
_ALPHA = 32
"""The masks are this many times as wide as all that they hide."""
_LOG_TRIES = 12 / _ALPHA + 1 / (2 * _ALPHA**2)
"""The logarithm of the mean number of tries, for a statistical distance of 2⁻¹⁰⁰."""
_TAIL = 1.1
"""N random coefficients exceed their expected norm by this factor at over twelve standard deviations."""
_SEED_BYTES = 32


@dataclass(frozen=True)
class Relation:
    """What is proved about each chunk.

    Attributes:
        image: The linear map, from secrets of shape (secrets, N) to polynomials (equations, primes, N).
            These may be unreduced, but under 1.5 × 2⁶².
        norms: For each secret, the norm that its sum over the chunks keeps to, whatever their shifts.
    """

    image: Callable[[Ints], Ints]
    norms: Sequence[float]

    @property
    def sigmas(self) -> Floats:
        return mask_sigmas(self.norms)


def mask_sigmas(norms: Sequence[float]) -> Floats:
    return _ALPHA * _TAIL * math.sqrt(REPEATS * len(norms)) * np.array(norms)


def proof_bytes(norms: Sequence[float]) -> int:
    return _SEED_BYTES + REPEATS * _answer_type(norms).itemsize


def proven_norms(norms: Sequence[float]) -> Floats:
    """Twice the polynomials of any one chunk have secrets within these norms, if the proof passes."""
    return 2 * _TAIL * math.sqrt(N) * mask_sigmas(norms) / math.sin(math.pi / (2 * N))


def prove(relation: Relation, secrets: Sequence[NDArray[Any]], statement: bytes) -> bytes:
    """`secrets` has an entry for each chunk. `statement` must fix the map and all of the polynomials."""
    random, sigmas = SecureRandom(), relation.sigmas
    while True:
        masks = np.stack([noise.gaussian(random, sigma, REPEATS * N).reshape(-1, N) for sigma in sigmas], 1)
        seed = _hash(statement, map(relation.image, masks))
        folded = _fold(secrets, seed)
        answers = masks + folded
        # Keep the answers with the probability that makes them look like the masks alone.
        hidden, shown = folded / sigmas[:, None], answers / sigmas[:, None]
        if math.log(random.uniform(1)[0]) < np.vdot(hidden, hidden / 2 - shown) - _LOG_TRIES:
            packed = np.empty(REPEATS, _answer_type(relation.norms))
            for at in range(len(sigmas)):
                packed[str(at)] = answers[:, at]
            return seed + packed.tobytes()


def verify(relation: Relation, polynomials: Iterable[NDArray[Any]], statement: bytes, proof: bytes) -> bool:
    """`polynomials` has an entry of shape (equations, primes, N) for each chunk."""
    if len(proof) != proof_bytes(relation.norms):
        return False
    seed, packed = proof[:_SEED_BYTES], np.frombuffer(proof, _answer_type(relation.norms), offset=_SEED_BYTES)
    answers = np.stack([packed[str(at)] for at in range(len(relation.norms))], 1, dtype=np.int64)
    if not _are_short(answers, relation.sigmas):
        return False
    chunks = list(polynomials)

    def commitment(answer: Ints, powers: list[int]) -> Ints:
        """The answer's image less the folded chunks, in place. X^N is −1."""
        image = relation.image(answer)
        for chunk, power in zip(chunks, powers, strict=True):
            ring.add_shifted(image, chunk, (power + N) % (2 * N))
        return image

    commitments = map(commitment, answers, _challenges(seed, len(chunks)))
    return hmac.compare_digest(seed, _hash(statement, commitments))


def _are_short(answers: Ints, sigmas: Floats) -> bool:
    return bool((np.linalg.norm(answers.astype(float), axis=-1) <= _TAIL * math.sqrt(N) * sigmas).all())


def _challenges(seed: bytes, chunks: int) -> list[list[int]]:
    """For each repeat, the power of X by which each chunk is multiplied."""
    random = SecureRandom(seed)
    powers: list[list[int]] = np.transpose([random.residues(2 * N, REPEATS) for _ in range(chunks)]).tolist()
    return powers


def _fold(chunks: Sequence[NDArray[Any]], seed: bytes) -> Ints:
    """For each repeat, the sum of the chunks, each times its power of X."""
    totals = np.zeros((REPEATS, *chunks[0].shape), np.int64)
    for total, powers in zip(totals, _challenges(seed, len(chunks)), strict=True):
        for chunk, power in zip(chunks, powers, strict=True):
            ring.add_shifted(total, chunk, power)
    return totals


def _hash(statement: bytes, commitments: Iterable[Ints]) -> bytes:
    digest = hashlib.sha256(b"fedveil proof 1\0" + hashlib.sha256(statement).digest())
    for commitment in commitments:
        digest.update(ring.to_bytes(ring.reduce(commitment)))
    return digest.digest()


def _answer_type(norms: Sequence[float]) -> np.dtype[Any]:
    sigmas = enumerate(mask_sigmas(norms))
    return np.dtype([(str(at), "<i4" if sigma < 2**27 else "<i8", N) for at, sigma in sigmas])
