"""CKKS on public material, over `tenseal.sealapi`.

A ciphertext's *depth* is the number of primes that it has lost. No operation changes an operand.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, SupportsBytes, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi

from fedveil_core.arrays import Floats, Ints
from fedveil_core.errors import FedveilError
from fedveil_crypto.ckks import key_loading, wire
from fedveil_crypto.ckks.parameters import KeyPlan, Parameters

Ciphertext: TypeAlias = Any
Plaintext: TypeAlias = Any
Values: TypeAlias = NDArray[np.inexact[Any]]
Slots: TypeAlias = Values | float


@dataclass(frozen=True)
class PublicKeys:
    """Serialised, and read only when they are loaded."""

    public: SupportsBytes
    relinearisation: SupportsBytes
    galois: SupportsBytes


@functools.cache
def _seal_context(parameters: Parameters) -> Any:
    """Tables of up to 50 MB that depend on no key, so the parties in one process share them."""
    moduli = sealapi.CoeffModulus.Create(parameters.degree, list(parameters.prime_bits))
    settings = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    settings.set_poly_modulus_degree(parameters.degree)
    settings.set_coeff_modulus(moduli)
    context = sealapi.SEALContext(settings, True, sealapi.SEC_LEVEL_TYPE.TC128)
    # SEAL only sets a flag for parameters that are insecure.
    if not context.parameters_set():
        raise FedveilError(f"CKKS parameters refused: {context.parameters_error_message()}.")
    return context


@functools.cache
def _slot_roots(degree: int) -> tuple[Values, Ints]:
    """Slot j holds a polynomial's value at ζ^(3^j), with ζ = exp(πi/N).

    Returns the powers of ζ that turn a Fourier transform into the values at all odd powers, and where each
    slot lies among those.
    """
    order = np.array([pow(3, slot, 2 * degree) // 2 for slot in range(degree // 2)])
    return np.exp(1j * np.pi * np.arange(degree) / degree), order


class Context:
    """A parameter set at 128-bit security, with its encoder."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.slots = parameters, parameters.slots
        self.seal = _seal_context(parameters)
        self.encoder = sealapi.CKKSEncoder(self.seal)
        self._evaluator = sealapi.Evaluator(self.seal)
        moduli = self.seal.first_context_data().parms().coeff_modulus()
        self.primes: list[int] = [modulus.value() for modulus in moduli]
        self.opening_depth = len(self.primes) - 2
        self._ids = []
        level = self.seal.first_context_data()
        for _ in self.primes:
            self._ids.append(level.parms_id())
            level = level.next_context_data()

    def depth(self, ciphertext: Ciphertext) -> int:
        return len(self.primes) - int(ciphertext.coeff_modulus_size())

    def dropped_prime(self, depth: int) -> float:
        """A factor encoded at this scale leaves a ciphertext's scale as it was, after the rescale."""
        return float(self.primes[-1 - depth])

    def encode(self, values: Slots, depth: int, scale: float) -> Plaintext:
        plain = sealapi.Plaintext()
        self.encoder.encode(np.asarray(values).tolist(), self._ids[depth], scale, plain)
        return plain

    def encode_integers(self, coefficients: Floats, depth: int, scale: float) -> Plaintext:
        """Exactly this polynomial, if its coefficients are below 2⁴⁴. `scale` only labels it."""
        twist, order = _slot_roots(self.parameters.degree)
        plain = self.encode(np.fft.ifft(coefficients * twist, norm="forward")[order], depth, 1.0)
        plain.scale = scale
        return plain

    def decode(self, plain: Plaintext) -> Values:
        return np.array(self.encoder.decode_complex(plain))

    def form(self, depth: int, scale: float | None) -> wire.Form:
        return wire.Form(tuple(self._ids[depth]), self.parameters.degree, len(self.primes) - depth, scale)

    def load(self, content: bytes, depth: int, scale: float | None) -> Ciphertext:
        checked = wire.checked_ciphertext(content, self.form(depth, scale))
        ciphertext = wire.load_into(sealapi.Ciphertext(), self.seal, checked)
        if ciphertext.is_transparent():
            raise wire.Malformed("not encrypted")
        return ciphertext


class Ckks(Context):
    """Encryption and evaluation under adopted keys. None stands for an exact zero, which SEAL cannot hold."""

    def __init__(self, plan: KeyPlan) -> None:
        super().__init__(plan.parameters)
        self._elements = plan.parameters.galois_elements(plan.rotations)

    def adopt(self, keys: PublicKeys) -> None:
        # The old keys go first, or memory would have to hold both.
        self._galois = None
        self._encryptor = sealapi.Encryptor(self.seal, key_loading.public_key(self.seal, bytes(keys.public)))
        self._relinearisation = key_loading.relinearisation_keys(self.seal, bytes(keys.relinearisation))
        self._galois = key_loading.galois_keys(self.seal, bytes(keys.galois), self._elements)

    def encrypt(self, values: Slots, depth: int = 0, scale: float | None = None) -> Ciphertext:
        ciphertext = sealapi.Ciphertext()
        self._encryptor.encrypt(self.encode(values, depth, scale or self.parameters.scale), ciphertext)
        return ciphertext

    def add(self, a: Ciphertext | None, b: Ciphertext | None) -> Ciphertext | None:
        if a is None or b is None:
            return b if a is None else a
        return self._run("add", a, b)

    def add_many(self, terms: Iterable[Ciphertext | None]) -> Ciphertext | None:
        total, ours = None, False
        for term in terms:
            if ours and term is not None:
                with self._cancelling(total):
                    self._evaluator.add_inplace(total, term)
            elif term is not None:
                total, ours = self.add(total, term), total is not None
        return total

    def negate(self, a: Ciphertext) -> Ciphertext:
        return self._run("negate", a)

    def subtract(self, a: Ciphertext, b: Ciphertext) -> Ciphertext:
        return self._run("sub", a, b)

    def add_values(self, a: Ciphertext, values: Slots) -> Ciphertext:
        return self._run("add_plain", a, self.encode(values, self.depth(a), a.scale))

    def add_plain(self, a: Ciphertext, plain: Plaintext | None) -> Ciphertext:
        return a if plain is None else self._run("add_plain", a, plain)

    def encode_factor(self, values: Slots, depth: int, scale: float | None = None) -> Plaintext | None:
        """Encode `values` for `multiply_plain`; None if they all round to zero."""
        if not np.any(values):
            return None
        plain = self.encode(values, depth, scale or self.dropped_prime(depth))
        return None if plain.is_zero() else plain

    def multiply_plain(self, a: Ciphertext, factor: Plaintext | None) -> Ciphertext | None:
        return None if factor is None else self._run("multiply_plain", a, factor)

    def multiply(self, a: Ciphertext, b: Ciphertext) -> Ciphertext:
        """Not relinearised, so that products can be summed first."""
        return self._run("square", a) if a is b else self._run("multiply", a, b)

    def rescale(self, a: Ciphertext) -> Ciphertext:
        relinearised = a if a.size() == 2 else self._run("relinearize", a, self._relinearisation)
        return self._run("rescale_to_next", relinearised)

    def mod_switch(self, a: Ciphertext, depth: int) -> Ciphertext:
        """Drop primes without dividing. Large values wrap."""
        return a if self.depth(a) == depth else self._run("mod_switch_to", a, self._ids[depth])

    def rotate(self, a: Ciphertext, steps: int) -> Ciphertext:
        """Slot i takes the value of slot i + steps."""
        return self._run("rotate_vector", a, steps, self._galois)

    def inner_sum(self, a: Ciphertext, start: int, stop: int) -> Ciphertext:
        """Slot i becomes the sum of slots i, i + start, … below i + stop. Both are powers of two."""
        while start < stop:
            a = self._run("add", a, self.rotate(a, start))
            start *= 2
        return a

    def conjugate(self, a: Ciphertext) -> Ciphertext:
        return self._run("complex_conjugate", a, self._galois)

    def split_complex(self, a: Ciphertext) -> tuple[Ciphertext, Ciphertext]:
        """Return Re(a) and i·Im(a), at no cost in depth."""
        conjugate = self.conjugate(a)
        parts = self._run("add", a, conjugate), self._run("sub", a, conjugate)
        for part in parts:
            # The sum and the difference are twice the parts, and doubling the scale halves them exactly.
            part.scale = 2 * a.scale
        return parts

    def _run(self, operation: str, *operands: Any) -> Ciphertext:
        result = sealapi.Ciphertext()
        with self._cancelling(result):
            getattr(self._evaluator, operation)(*operands, result)
        return result

    @contextmanager
    def _cancelling(self, result: Ciphertext) -> Iterator[None]:
        """The randomness of two ciphertexts may cancel, as in x − x. SEAL then computes the right result,
        and raises because it is no longer encrypted; a fresh encryption of zero mends that."""
        try:
            yield
        except RuntimeError:
            if result.size() < 2 or not result.is_transparent():
                raise
            zero = sealapi.Ciphertext()
            self._encryptor.encrypt_zero(result.parms_id(), zero)
            zero.scale = result.scale
            self._evaluator.add_inplace(result, zero)
