"""Plaintext matrix × encrypted blocks, by baby-step giant-step diagonals (Halevi and Shoup, 2018).

A ciphertext is a column of blocks. Output block r is Σₖ matrix[r, k] × input block k: with a validation
row in each row of the matrix, one ciphertext holds every hidden unit of every row.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from fedveil_crypto.ckks.parameters import next_power_of_two
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, Plaintext, Values

_CACHE_BYTES = 1 << 30

Factors = list[Plaintext | None]


class FactorCache:
    """Keeps encoded plaintexts for as long as each round uses them, up to 1 GiB."""

    def __init__(self) -> None:
        self._current: dict[Hashable, tuple[Factors, int]] = {}
        self._previous: dict[Hashable, tuple[Factors, int]] = {}
        self._bytes = 0

    def new_round(self) -> None:
        self._previous, self._current, self._bytes = self._current, {}, 0

    def get(self, label: Hashable, source: Values, encode: Callable[[], Factors]) -> Factors:
        """`label` and the contents of `source` must determine what `encode` returns."""
        key = label, source.shape, hashlib.blake2b(source.tobytes(), digest_size=16).digest()
        if key in self._current:
            return self._current[key][0]
        if key in self._previous:
            factors, size = self._previous.pop(key)
        else:
            factors = encode()
            size = sum(8 * factor.coeff_count() for factor in factors if factor is not None)
        if self._bytes + size <= _CACHE_BYTES:
            self._current[key] = factors, size
            self._bytes += size
        return factors


@dataclass(frozen=True)
class Repeated:
    """Blocks `columns` of a range, first at block `start` and then every `period`, in all baby rotations.

    Blocks beyond the first `period` lie in the imaginary parts.
    """

    columns: slice
    start: int
    period: int
    babies: list[Ciphertext]


class BlockAlgebra:
    def __init__(self, ckks: Ckks, width: int) -> None:
        self._ckks, self._width = ckks, width
        self.blocks = ckks.slots // width
        self.cache = FactorCache()

    def repeat(
        self, chunks: Sequence[Ciphertext], blocks: range, depth: int, products: int, *, halved: bool = False
    ) -> list[Repeated]:
        """Cut `blocks` out of a real upload at `depth`, ready for that many products. Costs one level.

        `halved` uses the imaginary parts to halve the diagonals; the result is then for `real_product` alone.
        """
        ckks, pieces = self._ckks, []
        for chunk in range(blocks.start // self.blocks, (blocks.stop - 1) // self.blocks + 1):
            first, stop = max(blocks.start, chunk * self.blocks), min(blocks.stop, (chunk + 1) * self.blocks)
            start, count = first % self.blocks, stop - first
            period = next_power_of_two(math.ceil(count / 2) if halved else count)
            wanted = np.zeros(self.blocks, dtype=complex)
            wanted[start : start + count] = np.where(np.arange(count) < period, 1, 1j)
            selector = self.factor(np.repeat(wanted, self._width), depth, ckks.dropped_prime(depth))
            cut = ckks.rescale(ckks.multiply_plain(ckks.mod_switch(chunks[chunk], depth), selector))
            babies = [ckks.inner_sum(cut, period * self._width, ckks.slots)]
            while len(babies) < min(period, 1 << round(math.log2(period * products) / 2 - 0.25)):
                babies.append(ckks.rotate(babies[-1], self._width))
            pieces.append(Repeated(slice(first - blocks.start, stop - blocks.start), start, period, babies))
        return pieces

    def product(self, matrix: Values, pieces: Sequence[Repeated]) -> Ciphertext | None:
        """`matrix` is padded with zeros to fit. Costs one level; None if it is all zero."""
        total = self._ckks.add_many(self._piece_product(matrix[:, piece.columns], piece) for piece in pieces)
        return None if total is None else self._ckks.rescale(total)

    def real_product(self, matrix: Values, pieces: Sequence[Repeated]) -> Ciphertext:
        """For a real matrix that is not zero, and halved pieces: Re((A − iB)(v + iw)) = Av + Bw."""
        half = self.product(matrix / 2, pieces)
        return self._ckks.add(half, self._ckks.conjugate(half))

    def factor(self, values: Values, depth: int, scale: float) -> Plaintext | None:
        ckks = self._ckks
        return self.cache.get((depth, scale), values, lambda: [ckks.encode_factor(values, depth, scale)])[0]

    def _piece_product(self, matrix: Values, piece: Repeated) -> Ciphertext | None:
        ckks, step = self._ckks, len(piece.babies)
        depth = ckks.depth(piece.babies[0])
        label = depth, piece.start % piece.period, piece.period, step
        diagonals = self.cache.get(label, matrix, lambda: self._diagonals(matrix, piece, depth))
        total = None
        # Horner's rule, so that every giant step is the same rotation and needs no key of its own.
        for giant in reversed(range(0, piece.period, step)):
            carried = None if total is None else ckks.rotate(total, step * self._width)
            products = map(ckks.multiply_plain, piece.babies, diagonals[giant : giant + step])
            total = ckks.add_many(itertools.chain([carried], products))
        return total

    def _diagonals(self, matrix: Values, piece: Repeated, depth: int) -> Factors:
        padded = np.zeros((self.blocks, 2 * piece.period), dtype=complex)
        padded[: len(matrix), : matrix.shape[1]] = matrix
        folded = padded[:, : piece.period] - 1j * padded[:, piece.period :]
        block = np.arange(self.blocks)
        factors = []
        for index in range(piece.period):
            baby = index % len(piece.babies)
            places = (block - index + baby) % self.blocks, (block + baby - piece.start) % piece.period
            factors.append(self._ckks.encode_factor(np.repeat(folded[places], self._width), depth))
        return factors
