"""Prepares one chunk of the aggregate for the key holder: a weighted sum, or the values for a statistic."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import SupportsBytes

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, Plaintext
from fedveil_crypto.protocol import masking
from fedveil_crypto.protocol.admission import load_admitted
from fedveil_crypto.randomness import SecureRandom

_SUM_MASK = 2.0**30
"""Fixed, since its width shows: one that followed the sum's size would tell of the weights."""
_SHIFT = 2.0**26
"""Times the size of a typical coordinate. Decoding errors grow with it, and would decide near-ties."""
_WIDEST_SHIFT = 2.0**34
_WIDEST_STRETCH = 2.0**6

Weight = float | Floats
"""One for a whole ciphertext, or one for each of its numbers."""
Terms = Sequence[tuple[SupportsBytes, Weight]]
"""The same chunk of several uploads, each with its weight."""


@dataclass(frozen=True)
class Blinding:
    """The server's secret map, used once: for each number, the key holder sees `stretch × it + shift`."""

    stretch: Weight
    shift: Floats

    def undo(self, opened: Floats) -> Floats:
        return (opened - self.shift) / self.stretch


class AggregateCircuit:
    """Works on admitted uploads alone, and so with just the primes for one more product."""

    def __init__(self, ckks: Ckks, layout: Layout) -> None:
        self._ckks, self._layout, self._depth = ckks, layout, ckks.opening_depth - 1
        self._lanes = 1 + layout.paired

    def masked_sum(self, terms: Terms) -> tuple[bytes, masking.UniformMask]:
        """Σ weight × chunk under a fresh mask that is uniform modulo Q."""
        return masking.mask_uniformly(self._ckks, self._sum(terms))

    def blinded_sum(self, terms: Terms) -> tuple[list[bytes], Blinding]:
        """The same under a bounded mask, for a key holder of the first release, which can only decode."""
        blinding = Blinding(1.0, masking.random_mask(self._layout.per_chunk, _SUM_MASK))
        return [self._mask(self._sum(terms), blinding)], blinding

    def shuffled(self, chunks: Sequence[SupportsBytes], typical: float) -> tuple[list[bytes], Blinding]:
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

    def _parts(self, chunk: SupportsBytes) -> tuple[Ciphertext, Ciphertext]:
        return self._ckks.split_complex(self._load(chunk))

    def _load(self, chunk: SupportsBytes) -> Ciphertext:
        return load_admitted(self._ckks, chunk, self._depth)

    def _sum(self, terms: Terms) -> Ciphertext:
        ckks = self._ckks
        total = ckks.add_many(self._weighted(terms))
        return ckks.encrypt(0.0, ckks.opening_depth) if total is None else ckks.rescale(total)

    def _weighted(self, terms: Terms) -> Iterator[Ciphertext | None]:
        ckks = self._ckks
        alike: dict[float, list[SupportsBytes]] = defaultdict(list)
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
