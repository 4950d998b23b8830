"""The key holder's service: who may call it, in what order and how often, and what it writes down."""

import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedveil_core.config import Needs, build_config
from fedveil_core.errors import FedveilError
from fedveil_core.storage.files import read_records
from fedveil_crypto.ckks import wire
from fedveil_crypto.keyholder.service import _CALLS
from fedveil_crypto.protocol.noise import VECTOR_NORM
from fedveil_crypto.protocol.terms import Terms
from fedveil_crypto.ring import N
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.errors import Code, Refused
from fedveil_proto.transport.service import PROTOCOL, SERVER, LocalLink, Peer
from fedveil_server.backends.base import RoundLost
from support.by_hand import LINEAR, SIZE, Parties, some_updates
from support.harness import shared_ckks

pytestmark = pytest.mark.usefixtures("shared_keys")

UPDATES, ONES = some_updates(), np.ones(3)
NAMES = ["client-1", "client-2", "client-3"]
SUMS = {"planes.evaluation": "exact", "planes.disclosure": "sums"}
MEDIAN = {"aggregation.rule": "median"}


def admitted(*arguments, **options):
    parties = Parties(*arguments, **options)
    parties.cohort(UPDATES)
    return parties


def ask(parties, method, **fields):
    kind = _CALLS[method][0]
    return parties.holders.ask(method, kind(**fields), pb.Numbers)[0]


def refused(parties, words, method, **fields):
    with pytest.raises(FedveilError, match=f"refused {method}: .*{words}"):
        ask(parties, method, **fields)


def result_of_a_circuit(parties):
    ckks = shared_ckks(parties.terms.circuit_keys)
    return wire.to_bytes(ckks.encrypt(0.3, ckks.opening_depth))


def test_a_client_cannot_call_any_operation():
    service = Parties().keyholders["keyholder"].service
    for method in service.endpoints:
        with pytest.raises(Refused, match="only a server"):
            LocalLink(service, Peer("client", "client-1")).call(method, _CALLS[method][0](), pb.Nothing)


def test_a_round_begins_only_on_the_holder_s_own_terms():
    parties = Parties()
    sound = {
        "protocol": PROTOCOL,
        "round": 1,
        "terms": parties.terms.text,
        "size": SIZE,
        "predictor_size": SIZE,
    }
    for words, changes in {
        "version mismatch": {"protocol": 1},
        "fewer rounds": {"round": 21},
        "round 0 needs": {"round": 0},
        "bad size": {"size": 2**28 + 1},
        "min_cohort is 1": {"terms": Parties({"encryption.min_cohort": 1}).terms.text},
        "config mismatch": {"terms": "[" * 10_000},
    }.items():
        refused(parties, words, "BeginRound", **sound | changes)


def test_the_steps_come_in_order_and_once():
    parties = Parties()
    parties.send(UPDATES)
    refused(parties, "not those committed to", "Admit", names=NAMES)
    assert parties.freeze() == {}
    refused(parties, "quota of 1 for freezing", "Freeze")
    refused(parties, "not those committed to", "Admit", names=NAMES, nonces=[b"chosen", parties.nonces[1]])
    refused(parties, "no frozen upload", "Admit", names=["client-4"], nonces=parties.nonces)
    parties.challenge(NAMES[:2])
    refused(
        parties, "challenge cannot change", "Admit", names=NAMES[2:], nonces=parties.nonces, point=b"other"
    )
    refused(parties, "admission comes first", "ShareSum", names=NAMES, weights=[1, 1, 1])
    refused(parties, "admission comes first", "ShareProducts", names=NAMES, questions=bytes(8 * N))


def test_a_round_may_begin_again_with_a_new_key_until_admission_and_its_end_forgets_the_shares():
    parties = Parties()
    stale = parties.send(UPDATES)
    parties.begin(1)
    assert {drop.check for drop in parties.admit(stale)[1].values()} == {"signature"}
    parties.begin(2)
    cohort = parties.cohort(UPDATES)
    parties.holders.ask("EndRound", pb.Clients(), pb.Costs)
    with pytest.raises(RoundLost, match="another key now"):
        cohort.open_sum(ONES, ONES)
    assert parties.keyholders["keyholder"].attempt is None


def test_every_span_of_a_sum_has_the_same_weights_and_a_generator_s_have_cover_of_their_own():
    parties = Parties({"clients": 4}, predictor_size=100)
    parties.cohort(some_updates(4))
    refused(parties, "bad weights", "ShareSum", names=NAMES, weights=[2**29] * 3)
    assert len(ask(parties, "ShareSum", names=NAMES, weights=[1, 1, 1]).values) == 4 * 100
    refused(parties, "weights cannot change", "ShareSum", names=NAMES, weights=[2, 1, 1])
    refused(parties, "min_cohort", "ShareSum", names=NAMES, weights=[1, 0, 0], generator=True)
    assert len(ask(parties, "ShareSum", names=NAMES, weights=[2, 1, 1], generator=True).values) == 4 * (
        SIZE - 100
    )


def test_an_operation_that_the_terms_do_not_call_for_is_refused():
    parties, client = admitted(needs=Needs()), {"client": "client-1"}
    refused(parties, "quota of 0", "ShareProducts", names=NAMES, questions=bytes(8 * N))
    refused(parties, "quota of 0", "ShareProducts", names=NAMES, questions=bytes(8 * N), planes=True)
    refused(parties, "keep the vectors from", "TakeVectors", count=1)
    refused(parties, "fewer distances", "BlindKeys", names=NAMES)
    refused(parties, "not blinded", "SharePairs", names=NAMES)
    refused(parties, "no shuffle", "ShareShuffled", names=NAMES, statistic="median", chunk=2)
    for method in ("FetchKeys", "Reencrypt", "OpenStatistic"):
        refused(parties, "no SEAL circuit", method)
    refused(parties, "no planes by sums", "ReadSums", **client)
    refused(parties, "no planes by rows", "ReadRows", labels=[0], classes=2, readouts=9, **client)


def test_a_verifying_holder_answers_only_for_short_vectors_that_it_has_seen():
    parties = admitted({"encryption.verify": True}, needs=LINEAR)
    refused(parties, "vectors that it has seen", "ShareProducts", names=NAMES, questions=bytes(8 * N))
    ask(parties, "TakeVectors", count=1, values=(1.01 * VECTOR_NORM * UPDATES[0]).astype("<i4").tobytes())
    refused(parties, "too long", "ShareProducts", names=NAMES)


@pytest.mark.parametrize("size", [3, 50, 200, 2000, 10**5])
@pytest.mark.parametrize("clients", [3, 600])
def test_without_dp_the_numbers_about_a_client_are_at_most_512_and_a_quarter_of_the_model(size, clients):
    terms = Terms.of(
        build_config({"clients": clients}),
        Needs(planes=True, first_order=True, distances=True, inner_products=256),
        size,
        size,
    )
    answers = terms.plane_products + terms.inner_products + terms.peers
    assert answers <= min(512, max(size / 4 - 1, 0))
    assert size < 2000 or answers == 40 + 256 + (2 if clients == 3 else 0)


@pytest.mark.parametrize("holders", [1, 2])
def test_a_statistic_needs_cover_and_must_leave_something_out(holders):
    parties = admitted(
        MEDIAN | {"encryption.keyholders": holders, "encryption.min_cohort": 4}, needs=Needs(statistic=True)
    )
    method, members = (
        ("ShareShuffled", {"names": NAMES, "chunk": 2})
        if holders > 1
        else ("OpenStatistic", {"ciphertexts": [b""] * 3})
    )
    refused(parties, "min_cohort", method, statistic="median", **members)
    refused(parties, "leaves nothing out", method, statistic="trimmed-mean", **members)
    refused(parties, "no such statistic", method, statistic="largest", **members)


def test_a_circuit_s_result_is_noised_rounded_and_the_round_s_one_aggregate():
    parties = admitted(MEDIAN)
    request = {"ciphertexts": [result_of_a_circuit(parties)] * 3, "statistic": "median"}
    steps = np.frombuffer(ask(parties, "OpenStatistic", **request).values)[::2] * 2**19
    assert (steps == steps.round()).all() and steps.std() == pytest.approx(np.sqrt(1 + 1 / 12), rel=0.1)
    refused(parties, "quota of 1 for statistics", "OpenStatistic", **request)
    refused(parties, "kind of aggregate", "ShareSum", names=NAMES, weights=[1, 1, 1])


def test_exact_sums_are_held_to_27_numbers_for_a_client_and_rows_are_refused(monkeypatch):
    # Shields declare fewer, and a user's rule gets the most.
    monkeypatch.setattr("fedveil_server.rules.shields.Shields.uses_plane_products", 40)
    parties = admitted(SUMS)
    totals = [result_of_a_circuit(parties)] * 14
    assert len(ask(parties, "ReadSums", client="client-1", totals=totals, readouts=27).values) == 8 * 27
    refused(
        parties, "quota of 1 for evaluations", "ReadSums", client="client-1", totals=totals[:1], readouts=1
    )
    refused(parties, "quota of 27", "ReadSums", client="client-2", totals=totals, readouts=28)
    refused(parties, "no planes by rows", "ReadRows", client="client-3", labels=[0], classes=2, readouts=9)


def test_each_release_is_in_the_log(tmp_path):
    cohort = Parties(needs=LINEAR, folder=tmp_path).cohort(UPDATES)
    cohort.inner_products(UPDATES[:2])
    cohort.squared_distances()
    cohort.open_sum(ONES, ONES)
    [log] = tmp_path.rglob("disclosures.jsonl")
    assert [(each["kind"], each["client"], each["numbers"]["server"]) for each in read_records(log)] == [
        *(("admission", name, 2) for name in NAMES),
        *(("inner-products", name, 2) for name in NAMES),
        ("distances", None, 3),
        ("aggregate", None, SIZE),
    ]


@pytest.mark.parametrize("name", ["releases.json", "disclosures.jsonl"])
def test_a_holder_that_could_not_write_its_ledger_or_its_log_releases_nothing_more(tmp_path, name):
    parties = Parties(folder=tmp_path)
    parties.send(UPDATES)
    parties.freeze()
    (blocked := parties.keyholders["keyholder"]._log.path.with_name(name)).mkdir()
    refused(parties, "cannot write", "Admit", names=NAMES[:1], nonces=parties.nonces)
    blocked.rmdir()
    refused(parties, "cannot write", "Admit", names=NAMES[1:], nonces=parties.nonces)


@pytest.mark.parametrize(
    ("keys", "needs"),
    [
        ({}, LINEAR),
        ({"encryption.verify": True, "encryption.keyholders": 2}, Needs(statistic=True, inner_products=8)),
        ({}, Needs(planes=True, statistic=True)),
    ],
    ids=["linear", "verifying and shuffling", "circuits"],
)
def test_any_request_gets_an_answer_or_a_clean_refusal(keys, needs):
    parties = admitted(keys, needs=needs)
    holder = next(iter(parties.keyholders.values()))
    policy, link = holder.attempt._policy, LocalLink(holder.service, SERVER)
    used, fixed = policy._used.copy(), policy._fixed.copy()
    contents = [b"", b"junk", bytes(16), bytes(4 * SIZE), b"\xff" * 8 * N, bytes(3 * 8 * N)]
    contents += [result_of_a_circuit(parties)] if parties.terms.circuit_keys else []
    numbers = st.sampled_from([0, 1, 2, 3, 2**32 - 1])
    values = {
        FieldDescriptor.TYPE_BYTES: st.sampled_from(contents),
        FieldDescriptor.TYPE_STRING: st.sampled_from(["", "client-1", "client-4", "median"]),
        FieldDescriptor.TYPE_UINT32: numbers,
        FieldDescriptor.TYPE_UINT64: numbers,
        FieldDescriptor.TYPE_BOOL: st.booleans(),
    }
    methods = set(holder.service.endpoints) - {"BeginRound", "Freeze", "FetchKeys", "EndRound", "Finish"}

    @settings(max_examples=250, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(sorted(methods)), st.data())
    def call(method, data):
        # As just after admission, so that a spent quota does not hide the decoder behind it.
        policy._used, policy._fixed = used.copy(), fixed.copy()
        kind = _CALLS[method][0]
        fields = {
            field.name: data.draw(
                st.lists(values[field.type], max_size=3) if field.is_repeated else values[field.type]
            )
            for field in kind.DESCRIPTOR.fields
        }
        if "names" in fields:
            fields["names"] = data.draw(st.sampled_from([NAMES, NAMES[:1], fields["names"]]))
        try:
            link.call(method, kind(**fields | {"key": holder.attempt.announcement.key}), pb.Nothing)
        except Refused as refusal:
            assert refusal.code not in (Code.INTERNAL, Code.UNAVAILABLE)

    call()
