"""What a rule may ask about the admitted updates of one round, whether or not they are encrypted."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedveil_core.arrays import Floats, Ints
from fedveil_core.config.needs import MOST_INNER_PRODUCTS, MOST_PLANE_PRODUCTS
from fedveil_core.costs import CostMeter
from fedveil_core.errors import FedveilError
from fedveil_core.planes.first_order import LinearForms
from fedveil_core.planes.readouts import Behaviour, Readout
from fedveil_core.statistics import Statistic
from fedveil_server.behaviour import exact_behaviour, first_order_behaviour, lengths_of
from fedveil_server.guards.bounds import check_distances, check_products
from fedveil_server.round_context import RoundContext

SAMPLE_CAP = 4
"""No client counts for more than this many times the median sample count, which nobody can verify."""
_NEGLIGIBLE = 0.1
"""Times the median norm."""
_BATCH_VALUES = 2**26
"""Vectors are multiplied in batches of at most so many numbers, or one by one."""
UNDECLARED = (
    "under encryption, a rule that {} must set {} = True on its class. A deployment then needs new kits."
)
_ONE_REQUEST = "With noise at the key holders, ask for all of them in one call. "


class Diverged(FedveilError):
    """The global model overflows, so no client's model can be compared with it."""


def capped_samples(claimed: Floats) -> Floats:
    """Nobody can verify a row count, so none counts for more than a few times the median."""
    return np.minimum(claimed, SAMPLE_CAP * np.sort(claimed)[(len(claimed) - 1) // 2])


class Cohort(ABC):
    """The admitted updates. Arrays have one entry for each of `names`, in order.

    Attributes:
        samples: The number of rows that each client claims, capped at a few times the median.
        norms: Each update's Euclidean norm.
        parameters: The length of one update.
    """

    noisy = False
    """Whether the key holders add noise for differential privacy. All norms are then the clip norm."""

    most_plane_products, most_inner_products = MOST_PLANE_PRODUCTS, MOST_INNER_PRODUCTS
    most_peers: float = np.inf
    """For each client. Under encryption, a small model allows fewer."""

    _resolution = 2.0**-46
    """Of a squared distance, relative to the largest that the two norms allow."""
    _norm_floor = 0.0
    """An update that is shorter counts as zero."""

    def __init__(
        self,
        names: Sequence[str],
        samples: Sequence[int],
        norms: Floats,
        parameters: int,
        context: RoundContext | None,
    ) -> None:
        self.names = list(names)
        self.samples = capped_samples(np.array(samples, dtype=float))
        self.norms, self.parameters = norms, parameters
        self.product_noise_bound: Floats = np.zeros(len(names))
        """How far encryption and noise may have moved each client's latest products with unit vectors."""
        self.products_left = MOST_INNER_PRODUCTS
        self._is_small = False
        self._context = context
        self._meter = CostMeter()
        self._distances: Floats | None = None
        self.observed: Behaviour | None = None

    def __len__(self) -> int:
        return len(self.names)

    @property
    def context(self) -> RoundContext:
        if self._context is None:
            raise FedveilError("this rule needs a model and validation rows, and bare updates have neither.")
        return self._context

    @property
    def velocity(self) -> Floats:
        """The decaying sum of the rule's steps. It is zero before there was one, and for bare updates."""
        velocity = None if self._context is None else self._context.velocity
        return np.zeros(self.parameters) if velocity is None else velocity

    def median_norm(self) -> float:
        """Of two middle norms, the lower. A minority cannot move it out of the range of the others' norms."""
        return float(np.sort(self.norms)[(len(self) - 1) // 2])

    def negligible(self) -> NDArray[np.bool_]:
        """Which updates are so much shorter than most that a step to one of them would stall training."""
        typical = self.median_norm()
        if typical <= 2 * self._norm_floor:
            return np.zeros(len(self), dtype=bool)
        return self.norms < max(_NEGLIGIBLE * typical, self._norm_floor)

    def squared_distances(self) -> Floats:
        """Return the squared distances between the updates, of shape (clients, clients)."""
        if self._distances is None:
            with self._meter.phase("distances"):
                distances = self._squared_distances()
            check_distances(distances, self.norms, self.names)
            # Below this, rounding or encryption noise would decide between updates that are in fact the same.
            floor = self._resolution * (self.norms[:, None] + self.norms[None, :]) ** 2 + 1e-14
            self._distances = np.where(distances < floor, 0.0, distances)
        return self._distances.copy()

    def inner_products(self, vectors: ArrayLike) -> Floats:
        """Multiply every client's update by each of the plaintext `vectors`.

        Under encryption only the products are disclosed. Each is off by about 1e-7 times the norms of its
        vector and its update. A rule may ask for `uses_inner_products` vectors in a round.

        Args:
            vectors: Shape (count, parameters).

        Returns:
            Shape (clients, count).
        """
        vectors = np.asarray(vectors, dtype=float)
        if vectors.ndim != 2 or vectors.shape[1] != self.parameters or not np.isfinite(vectors).all():
            raise FedveilError(
                f"cohort.inner_products() takes finite vectors of shape (count, {self.parameters}), and was "
                f"given {'NaN or infinity' if vectors.shape[1:] == (self.parameters,) else vectors.shape}."
            )
        # Unit vectors keep encrypted products in range, and small ones precise. `hypot` cannot overflow.
        lengths = np.hypot.reduce(np.abs(vectors), axis=1)
        units = vectors / np.where(lengths > 0, lengths, 1)[:, None]
        return self.stream_products(units, len(units)) * lengths

    def stream_products(self, vectors: Iterable[Floats], count: int) -> Floats:
        """The built-in rules' form of `inner_products`, which is not part of the stable interface.

        It takes `count` vectors, also as float32, and never holds more of them than fit in a batch.
        """
        if count > self.products_left:
            raise FedveilError(f"the rule asks for {count} inner products, and has {self._why_so_few()}")
        if not count:
            return np.zeros((len(self), 0))
        # The key holders price one noisy request a round.
        self.products_left = 0 if self.noisy else self.products_left - count
        with self._meter.phase("planes"):
            batches = self._batches(vectors, count)
            return np.hstack([self._products(batch, lengths_of(batch)) for batch in batches])

    def _why_so_few(self) -> str:
        left = f"{self.products_left} left in this round.\n{_ONE_REQUEST * self.noisy}"
        if self._is_small:
            return (
                f"{left}A model of {self.parameters} parameters allows no more, as they would give much of "
                "an update away. Ask for fewer, or use a larger model or differential privacy."
            )
        return (
            f"{left}Raise uses_inner_products on its class, up to {MOST_INNER_PRODUCTS}. A deployment then "
            "needs new kits."
        )

    def _batches(self, vectors: Iterable[Floats], count: int) -> Iterator[Floats]:
        size, rest = count if self.noisy else max(_BATCH_VALUES // self.parameters, 1), iter(vectors)
        for start in range(0, count, size):
            batch = next(rest)[None]
            if (rows := min(size, count - start)) > 1:
                first, batch = batch, np.empty((rows, self.parameters), batch.dtype)
                for row, vector in zip(batch, itertools.chain(first, rest), strict=False):
                    row[:] = vector
            yield batch

    def _products(self, vectors: Floats, lengths: Floats, *, planes: bool = False) -> Floats:
        products = self._inner_products(vectors, lengths, planes=planes)
        check_products(products / lengths, self.norms + self.product_noise_bound, self.names)
        return products

    def behaviour(self, readouts: Sequence[Readout] = (), squared: int | None = None) -> Behaviour:
        """Evaluate each `global + update` on the validation rows; a rule may ask once a round.

        Under first-order evaluation, the model is replaced by its linear approximation around the global
        model, and sums of squares are unbiased estimates.

        Under encryption, a readout's per-row values are off by about 1e-5 times its largest row of weights,
        or to first order its sum by 1e-7 times the norms of its gradient and the update. A rule that divides
        by `squares` needs a floor well above that.

        Args:
            readouts: Linear functions of a model's outputs, whose sums over the rows the rule wants.
            squared: To first order, only so many of them get a sum of squares, and the rest NaN.

        Returns:
            Each client's point on both planes, and the sums and sums of squares of the `readouts`.
        """
        if self.observed is not None:
            raise FedveilError("a rule may call cohort.behaviour() only once a round.")
        if not (most := self.most_plane_products):
            raise FedveilError(UNDECLARED.format("calls cohort.behaviour()", "uses_planes"))
        with self._meter.phase("planes"):
            context, squared = self.context, len(readouts[:squared])
            if not context.outputs.are_finite():
                raise Diverged("the global model's outputs on the validation rows are NaN or infinite")
            if context.first_order:
                self.observed = first_order_behaviour(context, readouts, squared, most, self._read_forms)
            else:
                self.observed = exact_behaviour(context, readouts, self._read_rows, self._read_sums)
        return self.observed

    def _read_forms(self, forms: LinearForms, kept: int | None) -> tuple[Floats, Floats | None]:
        """For each client, the sums and the sketches' norms; and the vector at the position `kept`."""
        places: list[int] = []
        found: dict[int | None, Floats] = {}

        def vectors() -> Iterator[Floats]:
            for place, vector in self.context.validation.linearise(self.context.model, forms):
                places.append(place)
                if place == kept:
                    found[place] = vector
                yield vector

        values = np.empty((len(self), len(forms.offsets)))
        for batch in self._batches(vectors(), len(forms.offsets)):
            at, lengths = places[-len(batch) :], lengths_of(batch)
            if self.noisy:
                # The buckets of a sketch are scaled together, so that noise weighs the same in each.
                lengths = forms.joint_lengths(lengths[np.argsort(at)])[at]
            values[:, at] = self._products(batch, lengths, planes=True)
        return forms.reduced(values), found.get(kept)

    @abstractmethod
    def _inner_products(self, vectors: Floats, lengths: Floats, *, planes: bool) -> Floats:
        """No vector is longer than its entry in `lengths`. `planes` says whose quota they take from."""

    @abstractmethod
    def _squared_distances(self) -> Floats: ...

    @abstractmethod
    def _read_rows(self, scored: Sequence[Readout]) -> tuple[Floats, Floats | None]:
        """What `reduce_rows` gives for the axes and `scored`, and the sliced Wasserstein distances."""

    @abstractmethod
    def _read_sums(self, coordinates: Sequence[Readout], scored: Sequence[Readout]) -> Floats:
        """For each client, the sum of each readout, then the sum of squares of each of `scored`."""


class OpenableCohort(Cohort):
    """A cohort as the round loop sees it: only the loop opens aggregates."""

    min_cohort = 1.0
    noise_bound = 0.0
    """The most that encryption and the key holders' noise add to the norm of the opened aggregate."""

    def charge_to(self, meter: CostMeter) -> None:
        self._meter = meter

    def allow_inner_products(self, count: int) -> None:
        self.products_left = min(count, self.most_inner_products)
        self._is_small = self.products_left < count

    @abstractmethod
    def open_sum(self, predictor: Floats, generator: Floats) -> Floats:
        """Σ weight × update, with one weight for each client's predictor and one for its generator."""

    @abstractmethod
    def open_statistic(self, members: Ints, statistic: Statistic) -> Floats:
        """The coordinate-wise `statistic` of the updates at the positions `members`."""

    @abstractmethod
    def open_votes(self, statistic: Statistic) -> Floats:
        """The same of all uploads, with the two halves of each taken as two members."""
