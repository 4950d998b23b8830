"""Evaluates an encrypted quadratic model on plaintext validation rows, and masks the readouts."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_core.planes.readouts import Part, Readout
from fedveil_crypto.circuits import masking
from fedveil_crypto.circuits.linear import BlockAlgebra
from fedveil_crypto.circuits.reencryption import Reencrypted, to_slots
from fedveil_crypto.ckks.packing import Blocks, Layout
from fedveil_crypto.ckks.parameters import KeyPlan, next_power_of_two
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks, Values

_PRODUCT_DEPTH = 3

Pair = Sequence[Readout]
"""One or two readouts that share ciphertexts, as their real and imaginary parts. That halves the work."""


class QuadraticCircuit:
    """`inputs` holds the rows that each network takes. Encoded diagonals are kept from round to round."""

    def __init__(self, ckks: Ckks, plan: KeyPlan, layout: Layout, inputs: dict[Part, Floats]) -> None:
        self._ckks, self._layout, self._width = ckks, layout, plan.width
        self._algebra = BlockAlgebra(ckks, plan.width)
        # z + z²/4 = (1 + z/2)² − 1: the half goes into the rows, and the bias is one more input.
        self._inputs = {part: np.column_stack([x, np.ones(len(x))]) / 2 for part, x in inputs.items()}
        self._rows = len(inputs["predictor"])
        self._tiles = [slice(start, start + plan.blocks) for start in range(0, self._rows, plan.blocks)]
        self.cache = self._algebra.cache

    def mask_rows(self, model: Sequence[Ciphertext], readouts: Sequence[Readout]) -> list[bytes]:
        """For each pair of readouts in turn, their values on every row."""
        counts = [len(range(self._rows)[tile]) for tile in self._tiles]
        return [
            masking.mask_rows(self._ckks, terms, self._width, count, both=len(pair) == 2)
            for pair, by_tile in self._terms(model, readouts)
            for count, terms in zip(counts, by_tile, strict=True)
        ]

    def mask_sums(
        self, model: Sequence[Ciphertext], readouts: Sequence[Readout], squared: int
    ) -> tuple[list[bytes], list[bytes]]:
        """The sums over rows of each pair of readouts, and of the square of each of the last `squared`."""
        ckks, sums, squares = self._ckks, [], []
        for at, (pair, tiles) in enumerate(self._terms(model, readouts)):
            total = ckks.mod_switch(ckks.add_many(tiles), ckks.opening_depth)
            sums.append(masking.mask_total(ckks, total, both=len(pair) == 2))
            lanes = [lane for lane in range(len(pair)) if 2 * at + lane >= len(readouts) - squared]
            values = [ckks.split_complex(ckks.inner_sum(tile, 1, self._width)) for tile in tiles if lanes]
            for lane in lanes:
                products = (ckks.multiply(parts[lane], parts[lane]) for parts in values)
                square = ckks.rescale(ckks.add_many(products))
                # The second lane holds i·y, whose square is −y².
                square = ckks.negate(square) if lane else square
                squares.append(masking.mask_block_total(ckks, square, self._width))
        return sums, squares

    def with_global(self, upload: Reencrypted, model: Floats) -> list[Ciphertext]:
        """`model + update`: the very upload that will be aggregated is the one judged."""
        ckks, positions = self._ckks, self._layout.positions
        slots = to_slots(model, ckks.parameters, positions)
        pairs = zip(upload.unmasked(ckks, positions), slots, strict=True)
        return [ckks.add_plain(chunk, self._algebra.factor(own, 0, chunk.scale)) for chunk, own in pairs]

    def _terms(
        self, model: Sequence[Ciphertext], readouts: Sequence[Readout]
    ) -> list[tuple[Pair, list[Ciphertext]]]:
        """For each pair, a ciphertext for each tile, in which each block sums to one row's values."""
        pairs = [readouts[at : at + 2] for at in range(0, len(readouts), 2)]
        sums: list[list[Ciphertext | None]] = [[None] * len(self._tiles) for _ in pairs]
        for part, blocks in self._layout.networks.items():
            weights = {
                at: _joined([readout.weights if readout.part == part else None for readout in pair])
                for at, pair in enumerate(pairs)
                if any(readout.part == part for readout in pair)
            }
            if weights:
                for at, tile, term in self._network(model, blocks, self._inputs[part], weights):
                    sums[at][tile] = self._ckks.add(sums[at][tile], term)
        return [
            (pair, [self._finish(total, pair, tile) for total, tile in zip(totals, self._tiles, strict=True)])
            for pair, totals in zip(pairs, sums, strict=True)
        ]

    def _network(
        self, model: Sequence[Ciphertext], blocks: Blocks, inputs: Floats, weights: dict[int, Values]
    ) -> Iterator[tuple[int, int, Ciphertext | None]]:
        """Yield the terms, not yet rescaled, that one network adds to each pair and tile."""
        ckks, algebra, tiles, width = self._ckks, self._algebra, self._tiles, self._width
        # Repeating a block takes the most rotations, so the second bias goes with the blocks before it,
        # unless that would double a long list of diagonals.
        columns = blocks.outputs + len(blocks.bias)
        together = columns <= max(4, next_power_of_two(blocks.outputs))
        for slab in range(blocks.slabs):
            first = algebra.repeat(model, blocks.first(slab), 0, len(tiles), halved=True)
            wanted = blocks.second(slab)
            if together and slab == blocks.slabs - 1:
                wanted = range(wanted.start, blocks.bias.stop)
            second = algebra.repeat(model, wanted, 1, len(tiles) * len(weights) + together)
            for tile, rows in enumerate(tiles):
                half = ckks.add_values(algebra.real_product(inputs[rows], first), 1.0)
                hidden = ckks.add_values(ckks.rescale(ckks.multiply(half, half)), -1.0)
                for at, matrix in weights.items():
                    # Folding the readout into the second layer makes it one product, however many outputs.
                    if (folded := algebra.product(matrix[rows], second)) is not None:
                        yield at, tile, ckks.multiply(hidden, folded)
        for index, block in enumerate(blocks.bias):
            if together:
                selector = np.tile(np.eye(columns)[blocks.outputs + index], (algebra.blocks, 1))
                bias = algebra.product(selector, second)
            else:
                bias = algebra.repeat(model, range(block, block + 1), _PRODUCT_DEPTH - 1, 1)[0].babies[0]
            for (at, matrix), (tile, rows) in itertools.product(weights.items(), enumerate(tiles)):
                values = self._in_blocks(matrix[rows, index * width : (index + 1) * width])
                factor = algebra.factor(values, _PRODUCT_DEPTH, hidden.scale)
                yield at, tile, ckks.multiply_plain(bias, factor)

    def _finish(self, total: Ciphertext | None, pair: Pair, rows: slice) -> Ciphertext:
        ckks = self._ckks
        if total is None:
            # The weights are all zero. Its scale is that of a square, as if it had been computed.
            scale = ckks.parameters.scale**3 / ckks.dropped_prime(_PRODUCT_DEPTH - 1)
            total = ckks.encrypt(0.0, _PRODUCT_DEPTH, scale)
        total = ckks.rescale(total)
        values = self._in_blocks(_joined([readout.offset[rows, None] for readout in pair]))
        return ckks.add_plain(total, self._algebra.factor(values, ckks.depth(total), total.scale))

    def _in_blocks(self, matrix: Values) -> Values:
        slots = np.zeros((self._algebra.blocks, self._width), dtype=complex)
        slots[: len(matrix), : matrix.shape[1]] = matrix
        return slots.ravel()


def _joined(lanes: Sequence[Floats | None]) -> Values:
    parts = (unit * lane for unit, lane in zip((1, 1j), lanes, strict=False) if lane is not None)
    return np.asarray(sum(parts))


def largest_safe_norm(plan: KeyPlan, inputs: dict[Part, Floats], model: Floats) -> float:
    """A bound on an update's norm from which follows that no slot of the evaluation overflows.

    For a model of norm B and a row of norm X (with its 1 for the bias), the hidden units have a norm of at
    most BX + (BX)²/4 and the outputs at most B times one more than that, which is under B(1 + BX/2)². A
    readout of unit weights is no larger, and at most twice that with its offset.
    """
    rows = len(inputs["predictor"])
    longest = max(float(np.sqrt(1 + (x**2).sum(axis=1).max())) for x in inputs.values())
    room = plan.parameters.headroom
    if plan.disclosure == "sums":
        # A slot's partial sum can straddle two rows, and its squares are added over the tiles.
        room = np.sqrt(room / np.ceil(rows / plan.blocks)) / 2
    # B(1 + BX/2)² ≤ (B + 2/X)³ X²/4.
    return float(np.cbrt(2 * room / longest**2) - 2 / longest - np.linalg.norm(model))
