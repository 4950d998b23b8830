"""SEAL's symmetric encryption under a given key, and on a given second polynomial."""

import functools
from typing import Any

import numpy as np
from tenseal import sealapi

from fedveil_crypto.ckks import wire
from fedveil_crypto.ring import PRIMES, N, Residues

_SPECIAL_PRIME = 2**60 - 163839
"""SEAL sets its last prime aside for key switching. Nothing is encrypted under it here."""


@functools.cache
def _context() -> Any:
    settings = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    settings.set_poly_modulus_degree(N)
    settings.set_coeff_modulus([sealapi.Modulus(prime) for prime in (*PRIMES, _SPECIAL_PRIME)])
    return sealapi.SEALContext(settings, False, sealapi.SEC_LEVEL_TYPE.TC128)


class OneTimeKey:
    """Every polynomial is in NTT form, of shape (primes, N)."""

    def __init__(self, key: Residues) -> None:
        self._context = context = _context()
        self._form = wire.Form(tuple(context.first_parms_id()), N, len(PRIMES), 1.0)
        whole = wire.Form(tuple(context.key_parms_id()), N, len(PRIMES) + 1, 1.0)
        content = wire.plaintext_bytes(np.pad(key, ((0, 1), (0, 0))), whole)
        secret = wire.load_into(sealapi.SecretKey(), context, content)
        self._encryptor = sealapi.Encryptor(context, secret)
        self._decryptor = sealapi.Decryptor(context, secret)
        self._evaluator = sealapi.Evaluator(context)

    def encrypt(self, messages: Residues, a: Residues) -> Residues:
        """−a·s + message + e, for each polynomial along the first axis of both.

        SEAL always draws a second polynomial a′ of its own, and encrypts zero as (−a′·s + e, a′). With
        (message, −a) added, that decrypts to the first polynomial that goes with a.
        """
        context, results = self._context, np.empty_like(messages)
        ciphertext, shift, moved = sealapi.Ciphertext(), sealapi.Ciphertext(), sealapi.Plaintext()
        head, primes = wire.ciphertext_head(self._form), np.array(PRIMES, np.uint64)[:, None]
        # One file is overwritten again and again, which is quicker than making a new one.
        with wire.temporary_file() as (file, path):
            for at, (message, own) in enumerate(zip(messages, a, strict=True)):
                file.seek(0)
                file.writelines([head, message.data, ((primes - own) * (own > 0)).data])
                file.flush()
                shift.load(context, path)
                self._encryptor.encrypt_zero_symmetric(ciphertext)
                self._evaluator.add_inplace(ciphertext, shift)
                self._decryptor.decrypt(ciphertext, moved)
                results[at] = wire.plaintext_residues(moved).reshape(own.shape)
        return results
