"""Inner products of encrypted updates with plaintext vectors: one level, and no rotation."""

from collections.abc import Sequence

from fedveil_core.arrays import Floats
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks
from fedveil_crypto.protocol.admission import Ciphertexts, load_admitted
from fedveil_crypto.protocol.masking import mask_total


def inner_products(
    ckks: Ckks, layout: Layout, uploads: Sequence[Ciphertexts], vectors: Floats
) -> list[list[bytes]]:
    """For each upload, a masked ciphertext for each pair of `vectors`, of shape (count, parameters).

    The real parts of its slots add up to the product with the first of the pair, and the imaginary parts to
    the product with the second.
    """
    depth = ckks.opening_depth - 1
    # For slots z and v that each hold two parameters, Re(z·v̄) and Im(z·iv̄) are their inner product.
    packed = [layout.pack(vector).conj() * 1j ** (at % 2) for at, vector in enumerate(vectors)]
    totals: list[list[Ciphertext | None]] = [[None] * len(vectors) for _ in uploads]
    for chunk in range(layout.chunks):
        factors = [ckks.encode_factor(vector[chunk], depth) for vector in packed]
        for upload, sums in zip(uploads, totals, strict=True):
            update = load_admitted(ckks, upload[chunk], depth)
            for at, factor in enumerate(factors):
                sums[at] = ckks.add(sums[at], ckks.multiply_plain(update, factor))
    return [[_mask_pair(ckks, sums[at : at + 2]) for at in range(0, len(sums), 2)] for sums in totals]


def _mask_pair(ckks: Ckks, pair: Sequence[Ciphertext | None]) -> bytes:
    """Join the real parts of the first with the imaginary parts of the second. None is a zero."""
    joined = ckks.add_many(
        ckks.split_complex(ckks.rescale(total))[lane] for lane, total in enumerate(pair) if total is not None
    )
    if joined is None:
        joined = ckks.encrypt(0.0, ckks.opening_depth)
    return mask_total(ckks, joined, both=len(pair) == 2)
