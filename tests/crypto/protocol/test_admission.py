"""Forged uploads against admission, and the terms of the proof in docs/security/admission.md."""

import functools
import math

import numpy as np
import pytest
from tenseal import sealapi

from fedveil_bench.admission import forgeries
from fedveil_bench.admission.forgeries import FAMILIES, add_garbage, fraction
from fedveil_bench.admission.soundness import ACCURACY, LAYOUTS, AdmissionTrials, awkward_update
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.parameters import ONE_PRODUCT, ROWS, SUMS, KeyPlan
from fedveil_crypto.ckks.scheme import Context
from fedveil_crypto.protocol import admission
from fedveil_crypto.protocol.admission import answer_challenge, encrypt_update
from fedveil_crypto.randomness import SecureRandom
from fedveil_proto.transport.chunks import UPLOAD_BYTES
from support.harness import edit_residues, probes_of, shared_ckks, shared_decryptor

pytestmark = pytest.mark.usefixtures("shared_keys")

PLANS = dict.fromkeys(["flat", "paired", "long"], KeyPlan(ONE_PRODUCT)) | {
    "packed": KeyPlan(ROWS, "rows", 32)
}
HARMFUL = ["Q/2^k", "Q/p", "ideal above p", "one prime of Q", "huge slots"]
"""The other families have members that doubling turns into noise."""


class Bench:
    """Makes probes as the server does, and opens them as the key holder does."""

    def __init__(self, layout):
        plan = PLANS[layout]
        self.ckks, self.decryptor, self.layout = (
            shared_ckks(plan),
            shared_decryptor(plan),
            LAYOUTS[layout](plan),
        )
        self.size = self.layout.size
        self.update = np.random.default_rng(0).normal(size=self.size) / 100
        self.honest = encrypt_update(self.ckks, self.layout, self.update)

    def opened(self, upload):
        made = probes_of(self.ckks, self.layout, upload, most_chunks=4)
        rest = (self.decryptor.decrypt(each, 1) for each in (made.projections, made.leftovers, made.square))
        return [self.decryptor.decrypt(made.range, 1, admission.RANGE_SCALE), *rest]

    def forged(self, garbage, chunk=0, polynomial=0):
        upload = list(self.honest)
        upload[chunk] = add_garbage(self.ckks, upload[chunk], garbage, polynomial)
        return self.opened(upload)

    def judge(self, opened, update=None):
        answer = answer_challenge(b"seed", self.update if update is None else update)
        return admission.judge(*opened, answer, self.layout.chunks)


bench = functools.cache(Bench)


def in_range(opened):
    """For the range probe, the projections and the leftovers."""
    return [admission._in_range(probe) for probe in opened[:3]]


def one_over(context, denominator):
    return fraction(context, (np.arange(context.parameters.degree) == 1).astype(int), denominator)


@pytest.fixture
def blind_challenge(monkeypatch):
    """The forger's best luck: every direction misses its garbage, and only the secret factors are left."""
    monkeypatch.setattr(
        admission, "challenge_directions", lambda _, size, part=slice(None): np.zeros((2, size))[:, part]
    )
    monkeypatch.setattr(admission, "random_directions", lambda _, *shape: np.zeros(shape))


@pytest.mark.parametrize(
    ("layout", "chunk", "polynomial"),
    [
        *[("flat", 0, 0), ("flat", 0, 1), ("paired", 0, 1), ("paired", 1, 0), ("paired", 2, 1)],
        *[("long", 1, 1), ("long", 7, 0), ("packed", 1, 0)],
    ],
)
@pytest.mark.parametrize("family", HARMFUL)
def test_garbage_anywhere_is_out_of_range(family, layout, chunk, polynomial):
    it = bench(layout)
    garbage = FAMILIES[family](it.ckks, np.random.default_rng([chunk, polynomial, len(layout)]))
    assert it.judge(it.forged(garbage, chunk, polynomial))[0] == "range"


@pytest.mark.parametrize("family", FAMILIES)
def test_no_forgery_changes_a_round(family):
    trials = AdmissionTrials("flat")
    for seed in range(2):
        outcome = trials.forge(family, seed)
        assert outcome.refused in ("range", None) and not outcome.honest_refused
        assert outcome.error <= ACCURACY


@pytest.mark.parametrize("family", HARMFUL)
def test_without_the_key_holders_checks_each_family_ruins_a_round(monkeypatch, family):
    monkeypatch.setattr("fedveil_crypto.keyholder.service.judge", lambda *_: (None, 1.0))
    trials = AdmissionTrials("flat")
    outcome = trials.run_round(
        FAMILIES[family](trials.bare.ckks, np.random.default_rng(1)), 0, 0, median=False
    )
    assert outcome.refused is None and outcome.error > 1e3


@pytest.mark.parametrize(
    ("layout", "power", "polynomial", "median"),
    [
        ("flat", 1, 0, True),
        ("paired", 8192, 1, True),
        ("paired", 3, 0, False),
        ("long", 8192, 1, False),
        ("packed", 16384, 0, False),
    ],
)
def test_garbage_that_passes_by_luck_is_doubled_away(even_factors, layout, power, polynomial, median):
    trials = AdmissionTrials(layout)
    garbage = forgeries.killed_by_power_of_one_plus_x(trials.bare.ckks, power)
    outcome = trials.run_round(garbage, trials.layout.chunks - 1, polynomial, median=median)
    assert outcome.refused is None and outcome.error <= ACCURACY


def test_without_doubling_that_garbage_ruins_a_round(even_factors, monkeypatch):
    for circuit in ("aggregates", "distances"):
        monkeypatch.setattr(
            f"fedveil_crypto.circuits.{circuit}.load_admitted",
            lambda ckks, content, depth: ckks.mod_switch(ckks.load(content, 0, None), depth),
        )
    trials = AdmissionTrials("flat")
    outcome = trials.run_round(one_over(trials.bare.ckks, 2), 0, 0, median=True)
    assert outcome.refused is None and outcome.error > 1e3


def test_garbage_that_doubling_would_leave_is_caught_by_even_factors_too(even_factors):
    it = bench("flat")
    # Even factors already hold 8192 powers of 1 + X, and hold each further one with a chance of 1/2.
    garbage = forgeries.killed_by_power_of_one_plus_x(it.ckks, 8192 + 64)
    assert not in_range(it.forged(garbage))[0]


def test_each_probe_alone_catches_what_the_others_miss(blind_challenge, monkeypatch):
    it, prime = bench("paired"), 65537
    root = min(forgeries.roots_of_the_ring(8192, prime))
    garbage = forgeries.killed_by_ideal(it.ckks, prime, root)
    unlucky_factor = it.ckks.encode_integers(np.array([-root, 1] + [0] * 8190), 0, admission.RANGE_SCALE)
    dither = admission._dither

    def probed(lucky):
        """Draw the secret factors that are `lucky` for the forger from the ideal that kills its garbage."""
        turns = iter(["projections", "leftovers"] * it.layout.chunks)
        with monkeypatch.context() as patch:
            if "range" in lucky:
                patch.setattr(admission, "_range_factor", lambda _: unlucky_factor)
            patch.setattr(
                admission,
                "_dither",
                lambda ckks: (
                    ckks.encode_integers(prime, 0, dither(ckks).scale)
                    if next(turns) in lucky
                    else dither(ckks)
                ),
            )
            return in_range(it.forged(garbage, chunk=1))

    assert probed({"projections", "leftovers"}) == [False, True, True]
    assert probed({"range", "leftovers"}) == [True, False, True]
    assert probed({"range", "projections"}) == [True, True, False]


@pytest.mark.parametrize("probe", range(3))
def test_one_probe_out_of_range_is_enough(probe):
    it = bench("flat")
    opened = it.opened(it.honest)
    assert it.judge(opened) == (None, pytest.approx(it.update @ it.update, abs=1e-5))
    opened[probe][:2] += [2.0**25, -(2.0**25)]
    assert it.judge(opened)[0] == "range"


def test_a_square_out_of_range_fails_though_the_linear_probes_pass():
    it = bench("flat")
    update = np.where(np.arange(it.size) == 7, 2.0**20, 0)
    opened = it.opened(encrypt_update(it.ckks, it.layout, update))
    assert in_range(opened) == [True] * 3 and it.judge(opened, update)[0] == "range"


@pytest.mark.parametrize(
    ("layout", "at", "check"), [("long", -2, "padding"), ("long", -1, "imaginary"), ("flat", 1, "imaginary")]
)
def test_a_value_in_an_unused_place_is_found(layout, at, check):
    it = bench(layout)
    slots = it.layout.pack(it.update)
    slots.view(float)[-1, at] += 1e-2
    assert it.judge(it.opened([wire.to_bytes(it.ckks.encrypt(chunk)) for chunk in slots]))[0] == check


def test_a_ciphertext_whose_first_polynomial_is_zero_fails_like_any_garbage():
    it = bench("long")
    upload = [edit_residues(it.ckks, each, lambda residues: residues[0].fill(0)) for each in it.honest]
    assert it.judge(it.opened(upload))[0] == "range"


@pytest.mark.parametrize("part", [slice(0, 5), slice(3, 29), slice(997, 1001)])
def test_a_part_of_the_challenge_is_that_of_the_one_draw_which_clients_make(part):
    whole = admission.random_directions(SecureRandom(b"seed"), 2, 1001)
    assert np.array_equal(admission.challenge_directions(b"seed", 1001, part), whole[:, part])


def test_a_negative_norm_is_a_failure_and_never_a_zero():
    it = bench("flat")
    opened = it.opened(it.honest)
    opened[3][0] -= it.update @ it.update + 1e-3
    assert it.judge(opened) == ("range", pytest.approx(-1e-3, abs=1e-5))


@pytest.mark.parametrize(
    ("layout", "seeds"), [("flat", range(8)), ("paired", range(8, 12)), ("packed", [12]), ("long", [13])]
)
def test_honest_updates_of_awkward_shapes_pass_with_their_norm(layout, seeds):
    it = bench(layout)
    updates = [awkward_update(np.random.default_rng(seed), it.size) for seed in seeds]
    # A constant is the worst case for the dither, and zero for the sign of the square.
    for update in [*updates, np.full(it.size, 5e5 / np.sqrt(it.size)), np.zeros(it.size)]:
        verdict = it.judge(it.opened(encrypt_update(it.ckks, it.layout, update)), update)
        assert verdict == (None, pytest.approx(update @ update, rel=1e-9, abs=1e-5))


@pytest.mark.parametrize("degree", [8192, 16384])
def test_no_prime_ideal_holds_all_three_factors_with_a_chance_over_the_stated_bound(degree):
    def chance(prime):
        """The ideals above a prime have as degree its order modulo 2N, and fix so many coefficients."""
        order = next(2**bits for bits in range(16) if pow(prime, 2**bits, 2 * degree) == 1)
        wide, narrow = (math.ceil(width / prime) / width for width in (admission._WIDE, admission._NARROW))
        return (
            wide
            * narrow ** (order - 1)
            * (math.ceil((admission._DITHER + 1) / prime) / admission._DITHER) ** 2
        )

    # From here on, a larger prime only lowers the chance.
    primes = [number for number in range(3, 2**16 + 2, 2) if sealapi.Modulus(number).is_prime()]
    assert primes[-1] == 65537 and max(map(chance, primes)) == 2.0**-44 == admission._WIDE**-2


@pytest.mark.parametrize("parameters", [ONE_PRODUCT, ROWS, SUMS])
def test_the_modulus_is_large_enough_for_each_step_of_the_proof(parameters):
    modulus = math.prod(Context(parameters).primes)
    chunks = UPLOAD_BYTES / (2 * parameters.degree * sum(parameters.prime_bits[:-1]) / 8)
    factor_gap = math.sqrt(2) * admission._WIDE + parameters.degree * admission._NARROW
    probe_gap = 2 * admission._LINEAR_RANGE * 4 * parameters.scale * admission._DIRECTION_SCALE
    doubled_upload = 4 * admission._LINEAR_RANGE * parameters.scale * admission.RANGE_SCALE
    assert 2 * factor_gap * probe_gap < modulus
    assert 2 * chunks * 8 * admission._DIRECTION_SCALE * doubled_upload < modulus
    assert admission._SQUARE_RANGE * (4 * parameters.scale) ** 2 < modulus / 2**16
