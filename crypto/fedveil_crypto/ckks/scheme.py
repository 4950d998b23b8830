"""CKKS on public material, over `tenseal.sealapi`.

A ciphertext's *depth* is the number of primes that it has lost. Only `add_inplace` changes an operand.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi

from fedveil_core.arrays import Floats, Ints
from fedveil_core.errors import FedveilError
from fedveil_crypto.ckks import key_loading, wire
from fedveil_crypto.ckks.parameters import Parameters

Ciphertext: TypeAlias = Any
Plaintext: TypeAlias = Any
Values: TypeAlias = NDArray[np.inexact[Any]]
Slots: TypeAlias = Values | float
Residues: TypeAlias = NDArray[np.uint64]
"""A polynomial in NTT form, with a row for each prime."""


@dataclass(frozen=True)
class PublicKeys:
    """Serialised. A client has only `public`. `galois` must hold keys for `rotations` and for conjugation."""

    public: bytes
    relinearisation: bytes = b""
    galois: bytes = b""
    rotations: tuple[int, ...] = ()


@functools.cache
def _seal_context(parameters: Parameters, primes: int | None = None) -> Any:
    """Tables of up to 50 MB that depend on no key, so the parties in one process share them.

    With `primes`, the context has only that many, and serves only to encrypt.
    """
    moduli = sealapi.CoeffModulus.Create(parameters.degree, list(parameters.prime_bits))
    settings = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    settings.set_poly_modulus_degree(parameters.degree)
    settings.set_coeff_modulus(moduli[:primes])
    context = sealapi.SEALContext(settings, primes is None, sealapi.SEC_LEVEL_TYPE.TC128)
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

    def encode_integers(self, coefficients: Ints | Floats | int, depth: int, scale: float) -> Plaintext:
        """Exactly this polynomial or constant, if its coefficients are below 2⁴⁴. `scale` only labels it."""
        if isinstance(coefficients, int):
            plain = self.encode(float(coefficients), depth, 1.0)
        else:
            twist, order = _slot_roots(self.parameters.degree)
            plain = self.encode(np.fft.ifft(coefficients * twist, norm="forward")[order], depth, 1.0)
        plain.scale = scale
        return plain

    def decode(self, plain: Plaintext) -> Values:
        return np.array(self.encoder.decode_complex(plain))

    def decode_coefficients(self, plain: Plaintext) -> Floats:
        """The polynomial's coefficients, divided by its scale."""
        degree = self.parameters.degree
        twist, order = _slot_roots(degree)
        values = np.zeros(degree, complex)
        values[order] = self.decode(plain)
        # The values at the other half of the roots are the conjugates of these.
        return 2 * (np.fft.fft(values, norm="forward") * twist.conj()).real

    def ciphertext(self, polynomials: Residues, scale: float, *, ntt: bool = True) -> Ciphertext:
        """From (2, primes, degree) values, which are coefficients unless they are in `ntt` form."""
        form = self.form(len(self.primes) - polynomials.shape[1], scale)
        ciphertext = self._load_checked(wire.ciphertext_bytes(polynomials, form, ntt=ntt))
        if not ntt:
            self._evaluator.transform_to_ntt_inplace(ciphertext)
        return ciphertext

    def coefficients(self, ciphertext: Ciphertext) -> Residues:
        """The coefficients of both polynomials, of shape (2, primes, degree)."""
        transformed = sealapi.Ciphertext()
        self._evaluator.transform_from_ntt(ciphertext, transformed)
        return wire.ciphertext_residues(wire.to_bytes(transformed), self.form(self.depth(ciphertext), None))

    def plaintext(self, residues: Residues, scale: float) -> Plaintext:
        form = self.form(len(self.primes) - len(residues), scale)
        return wire.load_into(sealapi.Plaintext(), self.seal, wire.plaintext_bytes(residues, form))

    def form(self, depth: int, scale: float | None) -> wire.Form:
        return wire.Form(tuple(self._ids[depth]), self.parameters.degree, len(self.primes) - depth, scale)

    def load(self, content: bytes, depth: int, scale: float | None) -> Ciphertext:
        return self.load_with_residues(content, depth, scale)[0]

    def load_with_residues(
        self, content: bytes, depth: int, scale: float | None
    ) -> tuple[Ciphertext, Residues]:
        """The ciphertext, and its two polynomials as values of shape (2, primes, degree)."""
        form = self.form(depth, scale)
        checked = wire.checked_ciphertext(content, form)
        return self._load_checked(checked), wire.ciphertext_residues(checked, form)

    def _load_checked(self, checked: bytes) -> Ciphertext:
        ciphertext = wire.load_into(sealapi.Ciphertext(), self.seal, checked)
        if ciphertext.is_transparent():
            raise wire.Malformed("not encrypted")
        return ciphertext


class Ckks(Context):
    """Encryption and evaluation under one key pair. None stands for an exact zero, which SEAL cannot hold."""

    def __init__(self, parameters: Parameters, keys: PublicKeys) -> None:
        super().__init__(parameters)
        self._public_key = key_loading.public_key(self.seal, keys.public)
        self._encryptor = sealapi.Encryptor(self.seal, self._public_key)
        self._direct_encryptors: dict[int, Any] = {}
        if keys.relinearisation or keys.galois:
            self._relinearisation = key_loading.relinearisation_keys(self.seal, keys.relinearisation)
            self._galois = key_loading.galois_keys(
                self.seal, keys.galois, parameters.galois_elements(keys.rotations)
            )

    def encrypt(self, values: Slots, depth: int = 0, scale: float | None = None) -> Ciphertext:
        ciphertext = sealapi.Ciphertext()
        self._encryptor.encrypt(self.encode(values, depth, scale or self.parameters.scale), ciphertext)
        return ciphertext

    def encrypt_directly(self, values: Slots, depth: int, scale: float) -> Ciphertext:
        """As `encrypt`, in little over half the time, and with about 16 times the noise.

        SEAL encrypts under one more prime, and divides by it to shrink the noise. This leaves that out.
        """
        if depth not in self._direct_encryptors:
            primes, degree = len(self.primes) - depth, self.parameters.degree
            whole = wire.Form((), degree, len(self.primes) + 1, None)
            residues = wire.ciphertext_residues(wire.to_bytes(self._public_key), whole)[:, :primes]
            context = _seal_context(self.parameters, primes)
            key = key_loading.public_key(
                context, wire.ciphertext_bytes(residues, self.form(depth, 1.0), ntt=True)
            )
            self._direct_encryptors[depth] = sealapi.Encryptor(context, key)
        ciphertext = sealapi.Ciphertext()
        self._direct_encryptors[depth].encrypt_zero(self._ids[depth], ciphertext)
        ciphertext.scale = scale
        if np.any(values):
            self._evaluator.add_plain_inplace(ciphertext, self.encode(values, depth, scale))
        return ciphertext

    def add(self, a: Ciphertext | None, b: Ciphertext | None) -> Ciphertext | None:
        if a is None or b is None:
            return b if a is None else a
        return self._run("add", a, b)

    def add_many(self, terms: Iterable[Ciphertext | None]) -> Ciphertext | None:
        total, ours = None, False
        for term in terms:
            if ours and term is not None:
                self.add_inplace(total, term)
            elif term is not None:
                total, ours = self.add(total, term), total is not None
        return total

    def add_serialised(self, a: bytes, b: bytes, depth: int, scale: float | None = None) -> bytes:
        return wire.to_bytes(self.add_inplace(self.load(a, depth, scale), self.load(b, depth, scale)))

    def negate(self, a: Ciphertext) -> Ciphertext:
        return self._run("negate", a)

    def subtract(self, a: Ciphertext, b: Ciphertext) -> Ciphertext:
        return self._run("sub", a, b)

    def add_inplace(self, total: Ciphertext | None, term: Ciphertext | None) -> Ciphertext:
        """Add in place, to a `total` that nothing else refers to."""
        if total is None or term is None:
            return term if total is None else total
        with self._cancelling(total):
            self._evaluator.add_inplace(total, term)
        return total

    def add_values(self, a: Ciphertext, values: Slots) -> Ciphertext:
        return self._run("add_plain", a, self.encode(values, self.depth(a), a.scale))

    def add_plain(self, a: Ciphertext, plain: Plaintext) -> Ciphertext:
        return self._run("add_plain", a, plain)

    def rerandomise(self, a: Ciphertext, values: Slots = 0.0) -> Ciphertext:
        """Add a fresh encryption of `values`, so that the result cannot be linked to `a`."""
        return self._run("add", a, self.encrypt(values, self.depth(a), a.scale))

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

    def relinearise(self, a: Ciphertext) -> Ciphertext:
        return a if a.size() == 2 else self._run("relinearize", a, self._relinearisation)

    def rescale(self, a: Ciphertext) -> Ciphertext:
        return self._run("rescale_to_next", self.relinearise(a))

    def mod_switch(self, a: Ciphertext, depth: int) -> Ciphertext:
        """Drop primes without dividing. Large values wrap, so this is for admitted updates only."""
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

    def doubled(self, a: Ciphertext) -> Ciphertext:
        """Twice the polynomials at twice the scale, and so the same values."""
        twice = self._run("add", a, a)
        twice.scale = 2 * a.scale
        return twice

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
        """Two clients may send ciphertexts whose randomness cancels. SEAL then computes the right result,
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
