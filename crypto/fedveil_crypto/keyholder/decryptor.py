"""One CKKS key pair. The secret key exists in this object alone, and is never serialised."""

import os

from tenseal import sealapi

from fedveil_core.arrays import Floats
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.parameters import KeyPlan
from fedveil_crypto.ckks.scheme import Ciphertext, Context, Plaintext, PublicKeys, Values
from fedveil_crypto.ckks.shortened import Shortened


class Decryptor:
    """Makes a key pair, named by its random `epoch`. It decrypts whatever it is given: `Policy` decides."""

    def __init__(self, plan: KeyPlan) -> None:
        self.epoch = os.urandom(16)
        self.context = Context(plan.parameters)
        generator = sealapi.KeyGenerator(self.context.seal)
        self._decryptor = sealapi.Decryptor(self.context.seal, generator.secret_key())

        public = sealapi.PublicKey()
        generator.create_public_key(public)
        # These forms replace half of each key by a seed.
        relinearisation = generator.create_relin_keys()
        # The bindings read these as Galois elements, not as steps.
        galois = generator.create_galois_keys(plan.parameters.galois_elements(plan.rotations))
        self.public_keys = PublicKeys(
            wire.to_bytes(public), wire.to_bytes(relinearisation), wire.to_bytes(galois), plan.rotations
        )

    def decrypt(self, content: bytes, depth: int | None = None, scale: float | None = None) -> Values:
        """Return the slots. They must not leave the key holder: with the ciphertext, they give away the key.

        The ciphertext must be at `depth` (by default the last one), and at `scale` if one is given.
        """
        context = self.context
        ciphertext = context.load(content, context.opening_depth if depth is None else depth, scale)
        return context.decode(self._plaintext(ciphertext))

    def decrypt_shortened(self, content: bytes, count: int) -> Floats:
        """The `count` numbers that a shortened ciphertext holds. They too must not leave as they are."""
        ciphertext = Shortened.from_bytes(self.context, content, count).padded(self.context)
        return self.context.decode_coefficients(self._plaintext(ciphertext))[:count]

    def decrypt_residues(self, content: bytes, *noises: Values) -> bytes:
        """The plaintext polynomial itself, after each of `noises` was encoded and added to it."""
        context = self.context
        ciphertext = context.load(content, context.opening_depth, None)
        for noise in noises:
            plain = context.encode(noise, context.opening_depth, ciphertext.scale)
            sealapi.Evaluator(context.seal).add_plain_inplace(ciphertext, plain)
        return wire.plaintext_residues(self._plaintext(ciphertext)).tobytes()

    def _plaintext(self, ciphertext: Ciphertext) -> Plaintext:
        plain = sealapi.Plaintext()
        self._decryptor.decrypt(ciphertext, plain)
        return plain
