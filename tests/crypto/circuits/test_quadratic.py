"""Encrypted evaluation against torch's own forward pass."""

import numpy as np
import pytest

from fedveil_bench.networks import initial_network
from fedveil_core.config import build_config
from fedveil_core.data.rows import Rows, Task
from fedveil_core.planes.readouts import Readout
from fedveil_crypto.circuits.masking import unpair
from fedveil_crypto.circuits.quadratic import QuadraticCircuit, largest_safe_norm
from fedveil_crypto.circuits.reencryption import Reencrypted, to_slots, wide_mask
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.parameters import plan_keys
from fedveil_crypto.protocol.noise import LONGEST_MESSAGE
from fedveil_server.classification.validation import ClassValidation
from fedveil_server.rules import needs_of
from support.harness import shared_ckks, shared_decryptor


class Case:
    def __init__(self, features, hidden, classes, rows, *, generator=True, disclosure="rows"):
        settings = {"model.hidden": hidden, "model.generator": generator, "planes.disclosure": disclosure}
        config, task = build_config(settings, {"planes.evaluation": "exact"}), Task((features,), classes)
        self.random, self.rows = np.random.default_rng(0), rows
        network = initial_network(config, task)
        self.model, self.plan = network.vector(), plan_keys(needs_of(config), config.model)
        x = self.random.normal(size=(rows, features)).clip(-3, 3).astype(np.float32)
        self.validation = ClassValidation(network, Rows(x, np.arange(rows) % classes))
        self.layout = Layout.quadratic(self.plan, features, hidden, classes, generator=generator)
        self.ckks, self.decryptor = shared_ckks(self.plan), shared_decryptor(self.plan)
        self.evaluator = QuadraticCircuit(self.ckks, self.plan, self.layout, self.validation.inputs())
        self.update = self.random.normal(0, 0.05, network.size)

    def encrypted(self):
        size, unit = len(self.update), np.linalg.norm(self.update) / LONGEST_MESSAGE
        slots = to_slots(
            self.update + unit * wide_mask(b"seed", size), self.plan.parameters, self.layout.positions
        )
        upload = Reencrypted([self.decryptor.encrypt(each, 0) for each in slots], b"seed", size, unit)
        return self.evaluator.with_global(upload, self.model)

    def expected(self, readouts):
        outputs = self.validation.outputs(self.model + self.update)
        return np.array([readout.read(outputs) for readout in readouts])

    def found(self, readouts):
        slots = np.array(
            [self.decryptor.decrypt(c) for c in self.evaluator.mask_rows(self.encrypted(), readouts)]
        )
        pairs = slots.reshape((len(readouts) + 1) // 2, -1, self.plan.width).sum(axis=2)
        return unpair(pairs[:, : self.rows], len(readouts))

    def random_readout(self, part, outputs):
        weights = self.random.normal(size=(self.rows, outputs))
        return Readout(
            part, weights / np.linalg.norm(weights, axis=1).max(), self.random.normal(size=self.rows)
        )


@pytest.mark.parametrize(
    ("shape", "generator", "chunks"),
    [
        pytest.param((7, 20, 3, 50), True, 1, id="no powers of two"),
        pytest.param((1, 3, 2, 2), True, 1, id="tiny"),
        pytest.param((3, 32, 2, 300), True, 1, id="rows span ciphertexts"),
        pytest.param((3, 70, 2, 9), False, 1, id="wider than a block"),
        pytest.param((3, 3, 6, 9), False, 1, id="more classes than hidden units"),
        pytest.param((260, 32, 2, 9), False, 2, id="one layer spans ciphertexts"),
    ],
)
def test_logits_and_counterfactuals_agree_with_the_plaintext_twin(shape, generator, chunks):
    case = Case(*shape, generator=generator)
    readouts = [*case.validation.axes.row_readouts(), case.random_readout("predictor", shape[2])]
    assert case.layout.positions.max() // case.ckks.slots + 1 == chunks
    assert case.found(readouts) == pytest.approx(case.expected(readouts), abs=1e-3)


def test_zero_and_vanishing_readouts_do_not_trip_seal():
    case = Case(3, 32, 2, 9, generator=False)
    case.update[:] = 0
    readouts = [Readout("predictor", np.full((9, 2), weight), np.arange(9.0)) for weight in (0, 1e-15)]
    assert case.found(readouts) == pytest.approx(np.tile(np.arange(9.0), (2, 1)), abs=1e-3)


def test_sums_over_rows_that_span_ciphertexts_agree_with_the_plaintext_twin():
    case = Case(3, 20, 3, 270, disclosure="sums")
    readouts = [case.random_readout(part, 3) for part in ("generator", "predictor", "generator")]
    sums, squares = case.evaluator.mask_sums(case.encrypted(), readouts, 2)
    expected = case.expected(readouts)
    assert unpair(np.array([case.decryptor.decrypt(c).sum() for c in sums]), 3) == pytest.approx(
        expected.sum(axis=1), abs=1e-3
    )
    found = [case.decryptor.decrypt(c).real[:: case.plan.width].sum() for c in squares]
    assert found == pytest.approx((expected[1:] ** 2).sum(axis=1), abs=1e-3)


@pytest.mark.parametrize("disclosure", ["rows", "sums"])
def test_the_worst_update_under_the_norm_cap_does_not_overflow(disclosure):
    case = Case(3, 32, 2, 256, generator=False, disclosure=disclosure)
    x = case.validation.axes.x
    longest = x[np.argmax((x**2).sum(axis=1))]
    # All of the norm goes into one hidden unit, aimed at the longest row, and its way to the first logit.
    case.update[:] = 0
    case.update[:3], case.update[128] = np.sqrt(2) * longest / np.linalg.norm(longest), 1
    case.update *= largest_safe_norm(case.plan, case.validation.inputs(), case.model) / np.sqrt(3)
    readouts = case.validation.axes.row_readouts()[:1]
    expected = case.expected(readouts)
    if disclosure == "rows":
        assert case.found(readouts) == pytest.approx(expected, abs=1e-5 * expected.max())
    else:
        square = case.evaluator.mask_sums(case.encrypted(), readouts, 1)[1][0]
        assert case.decryptor.decrypt(square).real[::32].sum() == pytest.approx((expected**2).sum(), rel=1e-4)


def test_diagonals_are_encoded_once_for_all_clients_and_rounds(monkeypatch):
    case = Case(3, 32, 2, 9, generator=False)
    readouts, cache = case.validation.axes.row_readouts(), case.evaluator.cache
    case.found(readouts)
    monkeypatch.setattr(
        case.evaluator._ckks, "encode_factor", lambda *_: pytest.fail("a diagonal was encoded again")
    )
    for _ in range(2):
        cache.new_round()
        case.found(readouts)
