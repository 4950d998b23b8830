from dataclasses import replace

import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedveil_core.config import build_config
from fedveil_core.storage.files import read_records
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.ckks.parameters import plan_keys
from fedveil_crypto.ckks.shortened import Shortened
from fedveil_crypto.keyholder.assembly import build_keyholder
from fedveil_crypto.keyholder.disclosure_log import VALUE_GRID
from fedveil_crypto.keyholder.policy import ATTEMPTS_PER_ROUND
from fedveil_crypto.pki.certificates import Authority
from fedveil_crypto.protocol.admission import answer_challenge, encrypt_update
from fedveil_crypto.protocol.masking import mask_uniformly
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.errors import Code, Refused
from fedveil_proto.transport.service import KEYHOLDER, PROTOCOL, SERVER, LocalLink, Peer
from fedveil_server.rules import needs_of
from support.harness import SMALL, probes_of, shared_ckks, shared_decryptor

pytestmark = pytest.mark.usefixtures("shared_keys")

FIRST_ORDER = {"aggregation.rule": "fbs", "planes.evaluation": "first-order"}


class Caller:
    """Calls a key holder as the server would, with two clients admitted."""

    def __init__(self, log=None, **keys):
        config = build_config(SMALL, {"rounds": 2}, keys)
        needs = needs_of(config)
        self.plan = plan_keys(needs, config.model)
        self.keyholder = build_keyholder(config, needs, Authority().issue(KEYHOLDER), log)
        self.link, self.ckks = LocalLink(self.keyholder.service, SERVER), shared_ckks(self.plan)
        self.begin(1)
        layout, update = Layout.flat(self.ckks.slots, 2), np.array([3.0, 4.0])
        self.probes = probes_of(self.ckks, layout, encrypt_update(self.ckks, layout, update))
        self.answer = answer_challenge(b"seed", update)
        self.verdicts = [self.admit(name) for name in ("client-1", "client-2")]
        self.masked = wire.to_bytes(self.ckks.encrypt(0.3, self.ckks.opening_depth))

    def begin(self, number, **fields):
        request = pb.Beginning(
            protocol=PROTOCOL, round=number, chunks=1, parameters=self.plan.describe_keys(), **fields
        )
        self.epoch = self.link.call("BeginRound", request, pb.Epoch).epoch

    def admit(self, name, answer=None):
        request = pb.Probes(epoch=self.epoch, client=name, claimed=answer or self.answer, **vars(self.probes))
        return self.link.call("Admit", request, pb.Verdict)

    def numbers(self, method, kind, **fields):
        return np.frombuffer(self.link.call(method, kind(epoch=self.epoch, **fields), pb.Numbers).values)


def test_a_client_cannot_call_any_operation():
    service = Caller().keyholder.service
    for method, endpoint in service.endpoints.items():
        with pytest.raises(Refused, match="only a server"):
            LocalLink(service, Peer("client", "client-1")).call(method, endpoint.request(), pb.Nothing)


def test_a_release_is_noised_rounded_and_in_the_log(tmp_path):
    caller = Caller(tmp_path / "log")
    assert caller.verdicts[0].norm == pytest.approx(5, abs=1e-5)
    opened = caller.numbers("OpenSum", pb.Blinded, ciphertexts=[caller.masked])
    assert (opened / VALUE_GRID == (opened / VALUE_GRID).round()).all()
    assert (opened - 0.3).std() == pytest.approx(VALUE_GRID * np.sqrt(1 + 1 / 12), rel=0.1)
    entries = [(entry["kind"], entry["client"], entry["numbers"]) for entry in read_records(tmp_path / "log")]
    assert entries[1:] == [
        ("admission", "client-2", {"keyholder": 5, "server": 1}),
        ("aggregate", None, {"keyholder": 0, "server": 4096}),
    ]


def test_a_sum_under_a_uniform_mask_is_noised_in_the_log_and_shares_the_quota(tmp_path):
    caller = Caller(tmp_path / "log")
    masked, mask = mask_uniformly(caller.ckks, caller.ckks.encrypt(0.3, 1))
    request = pb.Blinded(epoch=caller.epoch, ciphertexts=[masked], paired=True)
    noise = mask.remove(caller.ckks, caller.link.call("OpenMaskedSum", request, pb.Residues).values) - 0.3
    assert [noise.real.std(), noise.imag.std()] == pytest.approx([VALUE_GRID] * 2, rel=0.1)
    assert read_records(tmp_path / "log")[-1]["numbers"] == {"keyholder": 0, "server": 8192}
    for method in ("OpenMaskedSum", "OpenSum"):
        with pytest.raises(Refused, match="quota"):
            caller.link.call(method, request, pb.Nothing)


def test_a_sum_of_real_updates_gives_the_server_no_imaginary_parts(tmp_path):
    caller = Caller(tmp_path / "log")
    masked, mask = mask_uniformly(caller.ckks, caller.ckks.encrypt(0.3, 1))
    request = pb.Blinded(epoch=caller.epoch, ciphertexts=[masked])
    opened = mask.remove(caller.ckks, caller.link.call("OpenMaskedSum", request, pb.Residues).values)
    assert opened.real == pytest.approx(0.3, abs=2e-5) and np.median(np.abs(opened.imag)) > 1e5
    assert read_records(tmp_path / "log")[-1]["numbers"] == {"keyholder": 0, "server": 4096}


def test_a_key_is_signed_for_its_run_and_rounds_and_replaced_for_others(monkeypatch):
    made = []
    monkeypatch.setattr(
        "fedveil_crypto.keyholder.assembly.Decryptor", lambda plan: made.append(1) or shared_decryptor(plan)
    )
    caller = Caller(**{"rounds": 5, "encryption.rotate_every": 3})
    made.clear()

    def scope(number, run):
        caller.begin(number, run=run * 16)
        signed = caller.link.call("FetchKeys", pb.Epoch(epoch=caller.epoch), pb.Keys).public_key.scope
        return signed.run[:1], signed.first_round, signed.last_round, len(made)

    assert [scope(2, b"a"), scope(3, b"a"), scope(3, b"b"), scope(4, b"b")] == [
        (b"a", 1, 3, 1),
        (b"a", 1, 3, 1),
        (b"b", 1, 3, 2),
        (b"b", 4, 5, 3),
    ]


def test_a_server_with_another_seal_is_told_so():
    with pytest.raises(Refused, match=f"SEAL 4.0 and SEAL {wire.SEAL_VERSION} cannot read each other"):
        Caller().begin(2, seal="4.0")


def test_a_server_without_a_range_probe_is_served_with_one_warning(caplog):
    caller = Caller()
    caller.probes = replace(caller.probes, range=b"")
    assert [caller.admit(name).norm for name in ("client-3", "client-4")] == pytest.approx([5, 5], abs=1e-5)
    assert caplog.text.count("a forged upload can pass") == 1


@pytest.mark.parametrize("method", ["OpenSum", "OpenMaskedSum"])
def test_nothing_is_released_if_the_log_cannot_be_written(tmp_path, method):
    caller = Caller(tmp_path / "log")
    (tmp_path / "log").unlink()
    (tmp_path / "log").mkdir()
    with pytest.raises(Refused, match="cannot write"):
        caller.numbers(method, pb.Blinded, ciphertexts=[caller.masked])


def test_each_operation_has_a_quota_for_the_round():
    caller = Caller(**{"aggregation.rule": "bulyan"})
    calls = [
        lambda: caller.numbers("ReadDistances", pb.Distances, totals=[caller.masked]),
        lambda: caller.numbers(
            "OpenStatistic", pb.Blinded, ciphertexts=[caller.masked] * 2, statistic="median"
        ),
        lambda: caller.admit("client-3"),
    ]
    for call in calls[:2]:
        call()
        with pytest.raises(Refused, match="quota"):
            call()
    calls[2]()
    for call in (calls[2], lambda: caller.numbers("OpenSum", pb.Blinded, ciphertexts=[caller.masked])):
        with pytest.raises(Refused, match="quota"):
            call()


def test_quotas_cannot_be_renewed_without_end():
    caller = Caller()
    for _ in range(ATTEMPTS_PER_ROUND):
        caller.begin(2)
    for number in (2, 1):
        with pytest.raises(Refused, match="over, or was begun too often"):
            caller.begin(number)
    with pytest.raises(Refused, match="fewer rounds"):
        caller.begin(3)


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("ReadDistances", pb.Distances),
        ("OpenStatistic", pb.Blinded),
        ("ReadRows", pb.RowValues),
        ("ReadSums", pb.Sums),
        ("ReadProducts", pb.Sums),
    ],
)
def test_an_operation_that_the_config_does_not_need_is_refused(method, kind):
    with pytest.raises(Refused, match="does not use"):
        Caller().numbers(method, kind)


def test_sums_are_held_to_32_numbers_for_a_client_and_rows_are_refused():
    caller = Caller(**{"aggregation.rule": "fbs", "planes.disclosure": "sums"})
    assert (
        len(caller.numbers("ReadSums", pb.Sums, client="client-1", totals=[caller.masked] * 14, readouts=27))
        == 27
    )
    with pytest.raises(Refused, match="quota"):
        caller.numbers("ReadSums", pb.Sums, client="client-2", totals=[caller.masked] * 14, readouts=28)
    with pytest.raises(Refused, match="does not use planes by rows"):
        caller.numbers("ReadRows", pb.RowValues, client="client-2")


@pytest.mark.parametrize("method", ["OpenSum", "OpenMaskedSum"])
def test_nothing_is_opened_for_too_few_admitted_clients(method):
    caller = Caller(**{"encryption.min_cohort": 3})
    with pytest.raises(Refused, match="min_cohort"):
        caller.numbers(method, pb.Blinded, ciphertexts=[caller.masked])


def test_of_a_sketch_the_server_gets_the_norm_alone_and_only_once(tmp_path):
    caller = Caller(tmp_path / "log", **FIRST_ORDER)
    zero = Shortened.of(caller.ckks, caller.ckks.encrypt(0.0, 2), 9)
    request = {
        "client": "client-1",
        "ciphertexts": [bytes(zero.plus(np.array([7.0, 3, 0, 0, 0, 0, 0, 0, -4])))],
        "count": 9,
    }
    assert caller.numbers("ReadFirstOrder", pb.Products, **request, sketches=1) == pytest.approx(
        [7, 5], abs=2e-5
    )
    assert read_records(tmp_path / "log")[-1]["numbers"] == {"keyholder": 9, "server": 2}
    for method, changes, complaint in [
        ("ReadFirstOrder", {}, "quota for planes"),
        ("ReadFirstOrder", {"client": "client-3"}, "not admitted"),
        ("ReadFirstOrder", {"client": "client-2", "sketches": 2}, "more sketches than sums"),
        ("ReadFirstOrder", {"client": "client-2", "count": 28}, "quota for plane-sums"),
        ("ReadProducts", {}, "quota for inner-products"),
    ]:
        with pytest.raises(Refused, match=complaint):
            caller.numbers(method, pb.Products, **(request | changes))


def test_a_client_that_failed_gets_no_second_verdict_and_no_norm_is_released():
    caller = Caller()
    assert caller.admit("client-3", [0.0, 0.0]) == pb.Verdict(failed="knowledge")
    caller.begin(2)
    assert caller.admit("client-3") == pb.Verdict(failed="knowledge")


@pytest.mark.parametrize(
    "keys",
    [
        {"aggregation.rule": "support.rules:Undeclared"},
        {"aggregation.rule": "fbs", "planes.disclosure": "rows"},
        FIRST_ORDER,
    ],
)
def test_any_request_gets_an_answer_or_a_clean_refusal(keys):
    caller = Caller(**keys)
    keyholder, admitted = caller.keyholder, {"client-1", "client-2"}
    shortened = [byte * 8 * (8192 + 1) for byte in (b"\0", b"\1", b"\xff")]
    content = st.sampled_from([b"", b"junk", caller.masked, caller.probes.square, bytes(16), *shortened])
    values = {
        FieldDescriptor.TYPE_BYTES: content,
        FieldDescriptor.TYPE_STRING: st.sampled_from(["", "client-1", "client-3", "median"]),
        FieldDescriptor.TYPE_UINT32: st.sampled_from([0, 1, 2, 3, 2**32 - 1]),
        FieldDescriptor.TYPE_DOUBLE: st.floats(),
        FieldDescriptor.TYPE_BOOL: st.booleans(),
    }

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(sorted(set(keyholder.service.endpoints) - {"Finish", "FetchKeys"})), st.data())
    def call(method, data):
        # As at the start of a round, so that a spent quota does not hide the decoder behind it.
        keyholder._policy._used.clear()
        keyholder._policy.admitted |= admitted
        kind = keyholder.service.endpoints[method].request
        fields = {
            field.name: data.draw(
                st.lists(values[field.type], max_size=3) if field.is_repeated else values[field.type]
            )
            for field in kind.DESCRIPTOR.fields
        }
        if "epoch" in fields:
            fields["epoch"] = caller.epoch
        try:
            caller.link.call(method, kind(**fields), pb.Nothing)
        except Refused as refusal:
            assert refusal.code not in (Code.INTERNAL, Code.UNAVAILABLE)

    call()
