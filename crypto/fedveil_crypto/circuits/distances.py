"""Squared distances between encrypted updates."""

from collections.abc import Mapping, Sequence

from fedveil_core.arrays import Floats
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.packing import Span
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks
from fedveil_crypto.protocol.admission import Ciphertexts, load_admitted
from fedveil_crypto.protocol.masking import mask_total

_MASK = 2.0**16
"""Times the largest squared distance that the two norms allow."""


def squared_distances(
    ckks: Ckks,
    span: Span,
    uploads: Mapping[int, Ciphertexts],
    pairs: Sequence[tuple[int, int]],
    norms: Floats,
) -> list[bytes]:
    """For each pair of keys of `uploads`, a ciphertext whose slots add up to ‖a‖² + ‖b‖² − 2⟨a, b⟩ in `span`.

    Only the sum over all spans may go to the key holder, as the first span alone brings the mask.
    """
    layout = span.layout
    products: dict[tuple[int, int], Ciphertext] = dict.fromkeys([*pairs, *((i, i) for i in uploads)])
    for chunk in range(layout.chunks):
        values, conjugates = {}, {}
        for i, upload in uploads.items():
            update = load_admitted(ckks, upload[chunk], ckks.opening_depth - 1)
            values[i] = update if layout.paired else ckks.split_complex(update)[0]
            conjugates[i] = ckks.conjugate(update) if layout.paired else values[i]
        # Products are summed before they are relinearised.
        for i, j in products:
            products[i, j] = ckks.add_inplace(products[i, j], ckks.multiply(values[i], conjugates[j]))
    squares = []
    for i, j in pairs:
        lengths, cross = ckks.add(products[i, i], products[j, j]), products.pop((i, j))
        square = ckks.rescale(ckks.subtract(lengths, ckks.add(cross, cross)))
        bound = _MASK * max(norms[i] + norms[j], 1e-3) ** 2
        squares.append(mask_total(ckks, square, bound) if span.is_first else wire.to_bytes(square))
    return squares
