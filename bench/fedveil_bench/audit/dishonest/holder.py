"""What the only key holder tries, with an honest server. It is the federation's one colluder."""

from typing import Any

import numpy as np

from fedveil_bench.audit.dishonest.federation import Federation
from fedveil_bench.audit.dishonest.server import Guesses
from fedveil_core.arrays import Floats
from fedveil_crypto import ring
from fedveil_crypto.protocol import common
from fedveil_crypto.protocol.chunks import ZEROS
from fedveil_crypto.protocol.noise import SUM_BITS, lengthened, shortened
from fedveil_crypto.ring import PRIME, N
from fedveil_proto import fedveil_pb2 as pb
from fedveil_server.guards.bounds import ImpossibleResult, check_aggregate, sum_bound

_SHIFT = 0.5
"""Of the longest sum that the signed norms allow. The honest sum must still fit beside it."""


def read_questions(federation: Federation) -> Guesses:
    """Solve the questions about pairs for the ciphertexts, and decrypt those. An update must fit one chunk.

    A question is 2·Σ āⱼcⱼ + D, plus the server's noise. The holder made D, and is sent the chunks of zeros.
    """
    federation.play().squared_distances()
    asked, [attempt] = pb.Questions.FromString(federation.calls["SharePairs"][0]), federation.colluding
    blinded = ring.received(pb.Shares.FromString(federation.calls["BlindKeys"][1]).values, -1, N)
    doubled = ring.conjugate(ring.subtract(ring.received(asked.questions, -1, N), blinded))
    conjugates = ring.conjugate(common.polynomials(attempt._identity, range(ZEROS + 1)))
    known = [ring.sum_of_products(conjugates[:ZEROS], c) for c in ring.received(asked.zeros, -1, ZEROS, N)]
    rest = ring.subtract(doubled, ring.add(np.array(known), np.array(known)))
    inverse = np.array([pow(2 * int(value), -1, PRIME) for value in conjugates[ZEROS]], np.uint64)
    size, names = federation.terms.size, list(asked.names)
    ciphertexts = ring.coefficients(ring.multiply(rest, inverse))[:, :size]
    messages = ring.signed(ring.add(ciphertexts, attempt.shares.masks(names, range(size))))
    return {(name, federation.round): row for name, row in zip(names, messages.astype(float), strict=True)}


def shift_sum(federation: Federation, target: Floats) -> Floats:
    """Bend the share of the sum toward the unit vector `target`. Return what the server takes for the sum."""
    cohort, [attempt] = federation.play(), federation.colluding
    honest = attempt.shares.weighted_sum

    def bent(names: Any, weights: Any, coordinates: range, sigma: float) -> bytes:
        share = lengthened(np.frombuffer(honest(names, weights, coordinates, sigma), "<u4"), SUM_BITS)
        shift = _SHIFT * federation.terms.scales.gain * weights.sum() * target[coordinates]
        return shortened(ring.add(share, ring.residues(shift.astype(np.int64))), 0, SUM_BITS)

    vars(attempt.shares).update(weighted_sum=bent)
    even = np.full(len(cohort), 1 / len(cohort))
    aggregate = cohort.open_sum(even, even)
    try:
        check_aggregate(aggregate, sum_bound(even, even, cohort.norms) + cohort.noise_bound, cohort.norms)
    except ImpossibleResult as refusal:
        federation.refusals.append(str(refusal))
        return 0 * aggregate
    return aggregate
