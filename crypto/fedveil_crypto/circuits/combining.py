"""Operations that mix admitted updates: distances, weighted sums and blinded coordinate-wise values."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, Plaintext
from fedveil_crypto.protocol import masking
from fedveil_crypto.protocol.admission import load_admitted
from fedveil_crypto.randomness import SecureRandom

_DISTANCE_MASK = 2.0**16
_SUM_MASK = 2.0**30
"""Fixed, since its width shows: one that followed the sum's size would tell of the weights."""
_SHIFT = 2.0**26
"""Times the size of a typical coordinate. Decoding errors grow with it, and would decide near-ties."""
_WIDEST_SHIFT = 2.0**34
_WIDEST_STRETCH = 2.0**6

Weight = float | Floats
"""One for a whole ciphertext, or one for each of its numbers."""


@dataclass(frozen=True)
class Blinding:
    """The server's secret map, used once: for each number, the key holder sees `stretch × it + shift`."""

    stretch: Weight
    shift: Floats

    def undo(self, opened: Floats) -> Floats:
        return (opened - self.shift) / self.stretch


class Combiner:
    """Works on admitted uploads alone, and so with just the primes for one more product."""

    def __init__(self, ckks: Ckks, layout: Layout) -> None:
        self._ckks, self._layout, self._depth = ckks, layout, ckks.opening_depth - 1
        self._lanes = 1 + layout.paired

    def distances(
        self, uploads: Mapping[int, Sequence[bytes]], pairs: Sequence[tuple[int, int]], norms: Floats
    ) -> list[bytes]:
        """Reveal ‖a‖² + ‖b‖² − 2⟨a, b⟩ for each pair. Products are summed before they are relinearised."""
        ckks = self._ckks
        products: dict[tuple[int, int], Ciphertext] = dict.fromkeys([*pairs, *((i, i) for i in uploads)])
        for chunk in range(self._layout.chunks):
            loaded = {i: self._with_conjugate(upload[chunk]) for i, upload in uploads.items()}
            for i, j in products:
                products[i, j] = ckks.add_inplace(products[i, j], ckks.multiply(loaded[i][0], loaded[j][1]))
        masked = []
        for i, j in pairs:
            lengths, cross = ckks.add(products[i, i], products[j, j]), products.pop((i, j))
            square = ckks.rescale(ckks.subtract(lengths, ckks.add(cross, cross)))
            masked.append(
                masking.mask_total(ckks, square, _DISTANCE_MASK * max(norms[i] + norms[j], 1e-3) ** 2)
            )
        return masked

    def masked_sum(self, terms: Iterable[tuple[bytes, Weight]]) -> tuple[bytes, masking.UniformMask]:
        """Σ weight × chunk under a fresh mask that is uniform modulo Q."""
        return masking.mask_uniformly(self._ckks, self._sum(terms))

    def weighted_sum(self, terms: Iterable[tuple[bytes, Weight]]) -> tuple[list[bytes], Blinding]:
        """The same under a bounded mask, for a key holder of the first release, which can only decode."""
        blinding = Blinding(1.0, masking.random_mask(self._layout.per_chunk, _SUM_MASK))
        return [self._mask(self._sum(terms), blinding)], blinding

    def shuffled(self, chunks: Sequence[bytes], typical: float) -> tuple[list[bytes], Blinding]:
        """The clients' values of each coordinate, under its own permutation, sign, stretch and shift.

        The permutation is essential: under a shared mask alone, differences between clients lie open.
        `typical` is the size of a typical coordinate.
        """
        ckks, random, count = self._ckks, SecureRandom(), self._layout.per_chunk
        signed = random.symmetric(1.0, count)
        stretch = np.sign(signed) * _WIDEST_STRETCH ** np.abs(signed)
        blinding = Blinding(stretch, masking.random_mask(count, min(_SHIFT * typical, _WIDEST_SHIFT)))
        *others, last = map(self._load, chunks)
        # Each output is the last client's value, plus the difference to whichever other client it picks.
        # The last output takes the differences that remain. Both save encodings, which are the main cost.
        stretches = self._factors(stretch)
        base = self._dot([(ckks.split_complex(last), stretches)])
        differences = [ckks.split_complex(ckks.subtract(other, last)) for other in others]
        picks = [
            self._dot((parts, self._factors(stretch * (source == i))) for i, parts in enumerate(differences))
            for source in random.permutations(len(chunks), count)[:-1]
        ]
        outputs = [ckks.add(base, pick) for pick in picks]
        every = self._dot([([ckks.add_many(parts) for parts in zip(*differences, strict=True)], stretches)])
        outputs.append(ckks.add(base, ckks.subtract(every, ckks.add_many(picks))) if picks else base)
        return [self._mask(ckks.rescale(output), blinding) for output in outputs], blinding

    def _with_conjugate(self, chunk: bytes) -> tuple[Ciphertext, Ciphertext]:
        if not self._layout.paired:
            real, _ = self._parts(chunk)
            return real, real
        whole = self._load(chunk)
        return whole, self._ckks.conjugate(whole)

    def _parts(self, chunk: bytes) -> tuple[Ciphertext, Ciphertext]:
        return self._ckks.split_complex(self._load(chunk))

    def _load(self, chunk: bytes) -> Ciphertext:
        return load_admitted(self._ckks, chunk, self._depth)

    def _sum(self, terms: Iterable[tuple[bytes, Weight]]) -> Ciphertext:
        ckks = self._ckks
        total = ckks.add_many(self._weighted(terms))
        return ckks.encrypt(0.0, ckks.opening_depth) if total is None else ckks.rescale(total)

    def _weighted(self, terms: Iterable[tuple[bytes, Weight]]) -> Iterator[Ciphertext | None]:
        ckks = self._ckks
        alike: dict[float, list[bytes]] = defaultdict(list)
        for chunk, weight in terms:
            if isinstance(weight, float):
                alike[weight].append(chunk)
            else:
                yield self._dot([(self._parts(chunk), self._factors(weight))])
        for weight, chunks in alike.items():
            # Both parts get the same weight, so they need not be split; an unused one is zero.
            yield ckks.multiply_plain(
                ckks.add_many(map(self._load, chunks)), ckks.encode_factor(weight, self._depth)
            )

    def _factors(self, values: Floats) -> list[Plaintext | None]:
        """One for the real parts of a chunk, and one for the imaginary parts if they are in use."""
        # Splitting doubled the scale, and this takes that factor out again.
        scale = self._ckks.dropped_prime(self._depth) / 2
        return [
            self._ckks.encode_factor(lane, self._depth, scale) for lane in values.reshape(-1, self._lanes).T
        ]

    def _dot(
        self, terms: Iterable[tuple[Sequence[Ciphertext], Sequence[Plaintext | None]]]
    ) -> Ciphertext | None:
        return self._ckks.add_many(
            self._ckks.multiply_plain(part, factor)
            for parts, factors in terms
            for part, factor in zip(parts, factors, strict=False)
        )

    def _mask(self, ciphertext: Ciphertext, blinding: Blinding) -> bytes:
        return masking.add_mask(self._ckks, ciphertext, *blinding.shift.reshape(-1, self._lanes).T)
