"""Loads public, relinearisation and Galois keys, after checking their bytes as strictly as a ciphertext's.

Given the parameters, every byte of a serialised key is fixed, apart from its residues and seeds. So a key is
compared with that template, and no length, count or nested header that a peer chose ever reaches SEAL.
"""

import struct
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

from tenseal import sealapi

from fedveil_crypto.ckks import wire

_Template: TypeAlias = list[bytes | int]
"""In order: bytes that must be just so, and the lengths of the stretches between them that are free."""

_BLAKE2XB, _SEED_BYTES = b"\1", 64


def public_key(context: Any, content: bytes) -> Any:
    key = _load(sealapi.PublicKey(), context, content, _encryption_of_zero(context, seeded=False))
    if key.data().is_transparent():
        raise wire.Malformed("not a valid PublicKey: it would encrypt nothing")
    return key


def relinearisation_keys(context: Any, content: bytes) -> Any:
    return _load(sealapi.RelinKeys(), context, content, _switching_keys(context, 1, [0]))


def galois_keys(context: Any, content: bytes, elements: Sequence[int]) -> Any:
    """There must be a key for each of these Galois elements, and no other."""
    places = context.key_context_data().parms().poly_modulus_degree()
    template = _switching_keys(context, places, [element // 2 for element in elements])
    return _load(sealapi.GaloisKeys(), context, content, template)


def _load(key: Any, context: Any, content: bytes, template: _Template) -> Any:
    name, length = type(key).__name__, _length(template)
    body, at = wire.unwrapped(content, length, name), 0
    for part in template:
        if len(body) != length or (isinstance(part, bytes) and not body.startswith(part, at)):
            raise wire.Malformed(f"not a valid {name} for these parameters")
        at += _length([part])
    return wire.load_into(key, context, wire.header(length), body)


def _switching_keys(context: Any, places: int, filled: Sequence[int]) -> _Template:
    """A filled place has one encryption for each prime of a fresh ciphertext."""
    primes = len(context.first_context_data().parms().coeff_modulus())
    one = _encryption_of_zero(context, seeded=True)
    key: _Template = [struct.pack("<Q", primes), *[wire.header(_length(one)), *one] * primes]
    template: _Template = [struct.pack("<5Q", *context.key_parms_id(), places)]
    # An empty place is a count of zero.
    *gaps, tail = (after - before - 1 for before, after in pairwise([-1, *sorted(set(filled)), places]))
    for gap in gaps:
        template += [bytes(8 * gap), *key]
    return [*template, bytes(8 * tail)]


def _encryption_of_zero(context: Any, *, seeded: bool) -> _Template:
    """Under all primes. A seeded one has a seed in place of its second polynomial."""
    settings = context.key_context_data().parms()
    form = wire.Form(
        tuple(context.key_parms_id()), settings.poly_modulus_degree(), len(settings.coeff_modulus()), 1.0
    )
    words = form.words // 2 if seeded else form.words
    seed: _Template = [wire.header(1 + _SEED_BYTES) + _BLAKE2XB, _SEED_BYTES] if seeded else []
    return [wire.ciphertext_metadata(form) + wire.array_header(words), 8 * words, *seed]


def _length(template: _Template) -> int:
    return sum(part if isinstance(part, int) else len(part) for part in template)
