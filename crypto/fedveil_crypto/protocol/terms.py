"""The settings on which a client's privacy rests. Every holder signs them, and a client compares its own."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fedveil_core.arrays import Floats, Ints
from fedveil_core.config import Config, Needs, flatten
from fedveil_core.privacy.keyholder_noise import KeyHolderNoise, update_bound
from fedveil_core.voting import fewest_holders
from fedveil_crypto.ckks.parameters import STATISTICS_KEYS, KeyPlan, plan_keys
from fedveil_crypto.protocol.chunks import Chunks
from fedveil_crypto.protocol.noise import ERROR_VARIANCE, HINT_FACTOR, TOTAL_WEIGHT, Scales

MOST_PARAMETERS = 2**28
MOST_ANSWERS = 512
"""About one key. A cheating server can make each a hint about it."""
PARAMETERS_PER_NUMBER = 4
"""Without differential privacy, one number is released about a client for so many parameters, at most."""
FEWEST_PLANE_PRODUCTS = 10
"""What the scores of `fbs` take without plane coordinates: two sums and a sketch."""

_TIE_ERRORS = 16
"""Standard deviations of one value's error. A tie a − median = median − b has √6 times that error."""
_FLOOR = "encryption.min_cohort"


@dataclass(frozen=True, kw_only=True)
class Terms:
    """Of one kind of round. The quotas are for one client in one round.

    Attributes:
        holders: Those that take part, in order.
        size: The length of an update, of which the predictor comes first and the generator last.
        peers: With how many other updates one may be compared.
        statistics: The kinds of coordinate-wise statistic that may stand in for the sum.
        votes: Whether this is the round of class statistics.
        circuit_keys: If uploads may be encrypted again for SEAL circuits, the keys for that.
        noise: What the holders add for differential privacy.
        bound: Gives the norm to which a round's updates are then clipped.
        settings: The config keys behind `noise`.
    """

    holders: tuple[str, ...]
    clients: tuple[str, ...]
    size: int
    predictor_size: int
    min_cohort: float
    verify: bool = False
    plane_products: int = 0
    inner_products: int = 0
    peers: int = 0
    statistics: tuple[str, ...] = ()
    votes: bool = False
    circuit_keys: KeyPlan | None = None
    noise: KeyHolderNoise | None = None
    bound: Callable[[int], float | None] = lambda _: None
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, config: Config, needs: Needs, size: int, predictor_size: int) -> "Terms":
        """For the rounds of training. A rule gets less than it needs if the model is too small for that."""
        if config.dp.at_keyholders:
            # Their noise covers none of these, so they refuse them whatever the rule has declared.
            needs = needs.model_copy(update={"distances": False, "statistic": False, "first_order": True})
        exact = needs.planes and not needs.first_order
        holders = config.keyholder_names[:1] if exact else config.keyholder_names
        room = MOST_ANSWERS
        if config.dp.mechanism == "none" and not config.encryption.allow_small_model:
            # The norm is one of the numbers.
            room = min(room, max(size // PARAMETERS_PER_NUMBER - 1, 0))
        reserved = FEWEST_PLANE_PRODUCTS * needs.planes
        peers = config.clients_per_round - 1
        # Distances give way to the planes and to one inner product, as shields can do without them.
        peers *= needs.distances and peers + reserved + min(needs.inner_products, 1) <= room
        inner_products = min(needs.inner_products, max(room - peers - reserved, 0))
        plane_products = min(needs.plane_products * needs.planes, room - peers - inner_products)
        by_circuit = exact or (needs.statistic and len(holders) == 1)
        terms = cls(
            holders=tuple(holders),
            clients=tuple(config.client_names),
            size=size,
            predictor_size=predictor_size,
            min_cohort=config.min_cohort,
            verify=config.verified,
            plane_products=plane_products,
            inner_products=inner_products,
            peers=peers,
            statistics=needs.statistic_kinds if needs.statistic else (),
            circuit_keys=plan_keys(needs, config.model) if by_circuit else None,
        )
        if not config.dp.at_keyholders:
            return terms
        settings = flatten({"dp": config.dp.model_dump()})
        settings |= {"rounds": config.rounds, "clients in a round": config.clients_per_round}
        settings["data.validation"] = "synthetic" if config.data.synthetic_validation else "rows"
        noise = KeyHolderNoise.of(config, needs)
        return replace(terms, noise=noise, bound=partial(update_bound, config), settings=settings)

    @classmethod
    def of_votes(cls, config: Config, size: int) -> "Terms":
        """For the round of class statistics."""
        return cls(
            holders=tuple(config.keyholder_names[:1]),
            clients=tuple(config.client_names),
            size=size,
            predictor_size=size,
            min_cohort=fewest_holders(config),
            votes=True,
            circuit_keys=STATISTICS_KEYS,
        )

    @cached_property
    def chunks(self) -> Chunks:
        return Chunks(self.size)

    @cached_property
    def scales(self) -> Scales:
        answers = self.plane_products + self.inner_products + self.peers
        privacy = self.noise.admission_sigma if self.noise else 0.0
        return Scales(self.chunks.count, len(self.holders), answers, privacy, linear=not self.votes)

    @property
    def shuffled_tolerance(self) -> float:
        """How far the uploads' errors and the holders' noise can part a tie among shuffled integers."""
        return _TIE_ERRORS * math.sqrt(ERROR_VARIANCE + len(self.holders) * HINT_FACTOR**2) * TOTAL_WEIGHT

    @property
    def blinded_tolerance(self) -> float:
        """How far the uploads' errors can part a tie among blinded values, as a share of their range.

        Their absolute error would tell the holder the secret stretch. So this takes the range to be at least
        half the size of a typical coordinate.
        """
        return 2 * _TIE_ERRORS * math.sqrt(ERROR_VARIANCE * self.size) / self.scales.norm

    @property
    def shuffles(self) -> bool:
        """Whether a statistic is taken from a shuffle of the holders' shares."""
        return bool(self.statistics) and self.circuit_keys is None

    def product_noise(self, round_number: int, samples: Sequence[int]) -> Floats:
        """For differential privacy, each holder's noise on each client's products with vectors of length 1.

        It is to be multiplied by their largest singular value. `samples` are the clients' row counts.
        """
        return self._exposures(samples) * (self.noise.product_sigma(round_number) if self.noise else 0)

    def sum_noise(self, round_number: int, samples: Sequence[int], weights: Ints | Floats) -> float:
        """The same for each coordinate of a sum of messages."""
        sigma = self.noise.sum_sigma(round_number) if self.noise else 0
        return sigma * float((weights * self._exposures(samples)).max())

    def _exposures(self, samples: Sequence[int]) -> Floats:
        """The clip norm, as the length of a message's change."""
        norm, noise = self.scales.norm, self.noise
        rounding = 2 * self.scales.rounding / norm
        return np.array([norm * noise.exposure(count, rounding) if noise else 0.0 for count in samples])

    def part(self, *, generator: bool) -> range:
        """The coordinates of the generator or of the predictor, which may have different weights."""
        return range(self.predictor_size, self.size) if generator else range(self.predictor_size)

    @cached_property
    def text(self) -> str:
        """As JSON, under the names by which a mismatch is reported."""
        terms = {
            "dp.noise_at": "keyholder" if self.noise else "client",
            **self.settings,
            "the SEAL circuit": self.circuit_keys and self.circuit_keys.describe(),
            "encryption.keyholders": len(self.holders),
            "encryption.verify": self.verify,
            _FLOOR: self.min_cohort,
            "the clients' names": hashlib.sha256(json.dumps(self.clients).encode()).hexdigest()[:32],
            "the model's sizes": [self.size, self.predictor_size],
            "the quota of products for the planes": self.plane_products,
            "the rule's quota of inner products": self.inner_products,
            "the rule's quota of distances": self.peers,
            "the rule's statistic": self.statistics,
            "the round of class statistics": self.votes,
            "the norm of a message": self.scales.norm,
        }
        return json.dumps(terms)

    def mismatch(self, theirs: str, they: str, we: str, *, or_stricter: bool = False) -> str | None:
        """The first setting in which other terms differ, in words. `or_stricter` accepts a higher floor."""
        try:
            given = dict(json.loads(theirs))
        except (ValueError, TypeError, RecursionError):
            given = {}
        if or_stricter and isinstance(floor := given.get(_FLOOR), int | float) and floor > self.min_cohort:
            given[_FLOOR] = self.min_cohort
        for key, value in json.loads(self.text).items():
            if given.get(key) != value:
                values = json.dumps(given.get(key))[:80], json.dumps(value)
                return f"config mismatch: {key} is {values[0]} for {they}, and {values[1]} for {we}"
        return None
