"""Squared distances between encrypted updates."""

from collections.abc import Mapping, Sequence

from fedveil_core.arrays import Floats
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.scheme import Ciphertext, Ckks
from fedveil_crypto.protocol.admission import Ciphertexts, load_admitted
from fedveil_crypto.protocol.masking import mask_total

_MASK = 2.0**16
"""Times the largest squared distance that the two norms allow."""


def squared_distances(
    ckks: Ckks,
    layout: Layout,
    uploads: Mapping[int, Ciphertexts],
    pairs: Sequence[tuple[int, int]],
    norms: Floats,
) -> list[bytes]:
    """For each pair of keys of `uploads`, a masked ciphertext whose slots add up to ‖a‖² + ‖b‖² − 2⟨a, b⟩."""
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
    masked = []
    for i, j in pairs:
        lengths, cross = ckks.add(products[i, i], products[j, j]), products.pop((i, j))
        square = ckks.rescale(ckks.subtract(lengths, ckks.add(cross, cross)))
        masked.append(mask_total(ckks, square, _MASK * max(norms[i] + norms[j], 1e-3) ** 2))
    return masked
