"""The fastest bare encrypted average that we could write with TenSEAL. It checks nothing and hides no sum.

It calls SEAL directly, has a single prime, fills both parts of every slot, and divides after decrypting.
Rings under N = 8192 are no faster, since they need more calls, and short primes are slower to serialise.
"""

import time
from typing import Any

import numpy as np
from tenseal import sealapi

from fedveil_bench.speed.runs import checked_error
from fedveil_core.arrays import Floats
from fedveil_crypto.ckks import wire

_DEGREE, _PRIME_BITS, _SCALE = 8192, 60, 2.0**40


class BareAverage:
    """Does the work of all parties. The constructor generates the keys.

    With `shared_key`, every client has the secret key and can read the others' uploads. That encrypts
    faster, and replaces half of each ciphertext by a seed.
    """

    def __init__(self, *, shared_key: bool) -> None:
        settings = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
        settings.set_poly_modulus_degree(_DEGREE)
        settings.set_coeff_modulus(sealapi.CoeffModulus.Create(_DEGREE, [_PRIME_BITS]))
        self._context = context = sealapi.SEALContext(settings, False, sealapi.SEC_LEVEL_TYPE.TC128)
        generator, public = sealapi.KeyGenerator(context), sealapi.PublicKey()
        generator.create_public_key(public)
        self._encryptor = sealapi.Encryptor(context, public, generator.secret_key())
        self._decryptor = sealapi.Decryptor(context, generator.secret_key())
        self._encoder, self._evaluator = sealapi.CKKSEncoder(context), sealapi.Evaluator(context)
        self._shared_key = shared_key

    def measure(self, updates: Floats) -> dict[str, Any]:
        start = time.process_time()
        uploads = [self._upload(update) for update in updates]
        total = [self._open(self._add(each)) for each in zip(*uploads, strict=True)]
        seconds = time.process_time() - start
        mean = np.concatenate(total)[: updates.shape[1]] / len(updates)
        error = checked_error("TenSEAL", mean, updates.mean(axis=0), 1e-5)
        return {"seconds": seconds, "upload_bytes": sum(map(len, uploads[0])), "error": error}

    def _upload(self, update: Floats) -> list[bytes]:
        plain, ciphertext, upload = sealapi.Plaintext(), sealapi.Ciphertext(), []
        for chunk in np.pad(update, (0, -len(update) % _DEGREE)).reshape(-1, _DEGREE):
            self._encoder.encode(chunk.view(complex).tolist(), _SCALE, plain)
            if self._shared_key:
                ciphertext = self._encryptor.encrypt_symmetric(plain)
            else:
                self._encryptor.encrypt(plain, ciphertext)
            upload.append(wire.to_bytes(ciphertext))
        return upload

    def _add(self, contents: tuple[bytes, ...]) -> bytes:
        total = sealapi.Ciphertext()
        self._evaluator.add_many([self._load(content) for content in contents], total)
        return wire.to_bytes(total)

    def _open(self, content: bytes) -> Floats:
        plain = sealapi.Plaintext()
        self._decryptor.decrypt(self._load(content), plain)
        return np.array(self._encoder.decode_complex(plain)).view(float)

    def _load(self, content: bytes) -> Any:
        return wire.load_into(sealapi.Ciphertext(), self._context, content)


def bare_averages(updates: Floats) -> dict[str, dict[str, Any]]:
    """Both ways. Single runs vary by a tenth, so each gives the faster of two."""
    peers = {"tenseal": BareAverage(shared_key=False), "tenseal_shared_key": BareAverage(shared_key=True)}
    return {
        name: min(peer.measure(updates), peer.measure(updates), key=lambda run: run["seconds"])
        for name, peer in peers.items()
    }
