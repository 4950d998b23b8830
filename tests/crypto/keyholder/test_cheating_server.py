"""A server that leaves the protocol gets no update. Without the check that stops it, the same cheat does.

The settings are the defaults, unless a test says otherwise. The first client is the victim.
"""

from dataclasses import replace
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedveil_core.cover import levelled
from fedveil_core.errors import FedveilError
from fedveil_core.statistics import KINDS
from fedveil_crypto import ring
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.parameters import STATISTICS_KEYS
from fedveil_crypto.keyholder import attempt, ledger, shuffle
from fedveil_crypto.pki.signatures import sign
from fedveil_crypto.protocol import announcements, shares
from fedveil_crypto.protocol.chunks import ZEROS
from fedveil_crypto.protocol.noise import PRODUCT_BITS, lengthened
from fedveil_crypto.protocol.terms import Terms
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.service import SERVER, Peer
from support.by_hand import SIZE, Parties, cosine, divided, some_updates
from support.harness import shared_ckks

pytestmark = pytest.mark.usefixtures("shared_keys")

UPDATES = some_updates(8)
VICTIM = pytest.approx(UPDATES[0], abs=1e-5)
SHUFFLING = {"clients": 5, "aggregation.rule": "median", "encryption.keyholders": 2}


def admit_all(parties, headers=None):
    """As a server would that judges no upload."""
    if failed := parties.freeze(headers):
        raise FedveilError(f"the holders refuse {sorted(set(failed.values()))}")
    return parties.challenge(list(headers or parties.uploads))


def admitted(updates=UPDATES[:3], settings=None, **options):
    parties = Parties({"clients": len(updates)} | (settings or {}), len(updates[0]), **options)
    parties.send(updates)
    admit_all(parties)
    return parties


@pytest.mark.parametrize("holders", [1, 3])
def test_opening_one_upload(check, holders):
    parties = admitted(settings={"encryption.keyholders": holders})
    with check.refuses("min_cohort"):
        assert parties.raw_sum([1, 0, 0]) == VICTIM


def test_naming_one_upload_three_times(check):
    parties = admitted()
    with check.refuses("named twice"):
        assert parties.raw_sum([1, 1, 1], ["client-1"] * 3) / 3 == VICTIM


def test_skewing_the_weights(check):
    parties = admitted(UPDATES)
    with check.refuses("min_cohort"):
        assert cosine(parties.raw_sum([1] + [0.06] * 7), UPDATES[0]) > 0.98


@pytest.mark.parametrize("weights", [[1] + [0.06] * 7, [1, 0.01, 0.01]])
def test_the_most_skewed_weights_that_pass_keep_to_the_stated_cosine_also_beside_tiny_updates(weights):
    parties = admitted(UPDATES * np.array([1] + [1e-9] * 7)[:, None])
    opened = parties.raw_sum(np.floor(levelled(np.rint(np.multiply(weights, 2**24)), 3)) / 2**24)
    assert cosine(opened, UPDATES[0]) == pytest.approx(0.82, abs=0.02)


def test_using_updates_of_zero_as_cover(check):
    parties = admitted(UPDATES[:3] * [[1], [0], [0]])
    with check.refuses("min_cohort"):
        assert parties.raw_sum([1, 1, 1]) == VICTIM


def test_claiming_a_norm_for_updates_of_zero(check):
    parties = Parties()
    parties.send(UPDATES[:3] * [[1], [0], [0]])
    headers = {name: parties.header(name) for name in parties.names}
    for header in headers.values():
        header.norm = 1
    check.replace(attempt, "is_signed_by", lambda *_: True)
    with check.refuses("refuse .'signature'"):
        admit_all(parties, headers)
        assert parties.raw_sum([1, 1, 1]) == VICTIM


@pytest.mark.parametrize("factors", [[1, 0, 0], [30, 1, 1]], ids=["dropping others", "lifting one"])
def test_altering_ciphertexts_behind_fair_weights_gives_noise(check, factors):
    """Every upload has a key of its own. Under a common one, fair weights would open any such sum."""
    one = shares.Share.draw()
    check.replace(shares.Share, "draw", lambda: one)
    parties = admitted()
    total = ring.combine(
        np.array(list(map(parties.ciphertext, parties.names))), [3 * 2**19 * each for each in factors]
    )
    opened = parties.raw_sum([sum(factors) / 32] * 3, ciphertext=total)
    assert cosine(opened, UPDATES[0]) > 0.99 if check.removed else cosine(opened, UPDATES[0]) < 0.15


def test_asking_for_a_second_sum(check):
    parties = admitted(UPDATES[:4])
    first = parties.raw_sum([1, 1, 1, 1])
    with check.refuses("weights cannot change|quota of 1 for sums"):
        assert first - parties.raw_sum([0, 1, 1, 1]) == VICTIM


def test_asking_for_the_same_sum_until_its_noise_averages_out(check):
    parties = admitted()
    exact = sum(parties.decrypt(parties.ciphertext(name), parties.key(name)) for name in parties.names)
    first = parties.raw_sum([1, 1, 1]) - exact
    with check.refuses("quota of 1 for sums"):
        assert (
            np.mean([parties.raw_sum([1, 1, 1]) for _ in range(16)], axis=0) - exact
        ).std() < first.std() / 3


def test_asking_for_a_second_point_in_admission(check):
    parties = Parties()
    parties.send(UPDATES[:3])
    first = admit_all(parties)[0]
    with check.refuses("challenge cannot change|quota of 1 for admission"):
        key = ring.subtract(parties.challenge(["client-1"], point=2)[0], first)
        assert parties.decrypt(parties.ciphertext("client-1"), key) == VICTIM


def test_asking_for_the_point_at_which_the_answer_is_the_key(check):
    check.replace(shares.Share, "pad", lambda *_: np.zeros(ring.N, np.uint64))
    parties = Parties()
    parties.send(UPDATES[:3])
    opened = parties.decrypt(parties.ciphertext("client-1"), admit_all(parties)[0])
    assert opened == VICTIM if check.removed else cosine(opened, UPDATES[0]) < 0.15


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("last", "words"), [(1, "never repeat"), (2, "released round 2.*new kits")])
def test_replaying_a_round_in_which_clients_send_the_same_again(check, tmp_path, restart, last, words):
    if restart:
        check.replace(ledger, "write_ledger", lambda *_: None)
    else:
        check.replace(ledger.ReleaseLedger, "charge", lambda *_: None)
    parties = Parties({"clients": 4}, folder=tmp_path)
    parties.begin(last)
    parties.send(UPDATES[:4])
    admit_all(parties)
    first = parties.raw_sum([1, 1, 1, 1])
    if restart:
        parties.restart()
    with check.refuses(words):
        parties.begin(1)
        parties.send(UPDATES[:4])
        admit_all(parties)
        assert first - parties.raw_sum([0, 1, 1, 1]) == VICTIM


def test_replaying_uploads_in_a_later_round(check):
    lasting = X25519PrivateKey.generate()
    check.replace(attempt, "X25519PrivateKey", SimpleNamespace(generate=lambda: lasting))
    check.unbind(announcements, "round", slice(0))
    parties = admitted(UPDATES[:4])
    first = parties.raw_sum([1, 1, 1, 1])
    parties.begin(2)
    with check.refuses("refuse .'signature'"):
        admit_all(parties)
        assert first - parties.raw_sum([0, 1, 1, 1]) == VICTIM


@pytest.mark.parametrize(("signed_anew", "failure"), [(False, "signature"), (True, "share")])
def test_passing_one_client_s_share_as_those_of_others(check, signed_anew, failure):
    check.unbind(shares, "share", slice(1))
    if not signed_anew:
        check.replace(attempt, "is_signed_by", lambda *_: True)
    parties = Parties()
    parties.send(UPDATES[:1])
    headers = {name: parties.header("client-1") for name in parties.names}
    for name in parties.names[1:] * signed_anew:
        turn = parties.turn(name)
        statement = shares.statement(headers[name], parties.backend.attempt.identity, name, turn.model)
        headers[name].signature.CopyFrom(sign(statement, parties.credentials[name]))
    with check.refuses(f"refuse .'{failure}'"):
        admit_all(parties, headers)
        thrice = ring.combine(parties.ciphertext("client-1")[None], [3 * 2**24])
        assert parties.raw_sum([1, 1, 1], ciphertext=thrice) / 3 == VICTIM


def test_making_up_the_other_uploads(check):
    parties = Parties()
    parties.credentials |= dict.fromkeys(parties.names[1:], parties.authority.issue(SERVER))
    parties.send(UPDATES[:3])
    check.replace(attempt, "is_signed_by", lambda *_: True)
    with check.refuses("refuse .'signature'"):
        admit_all(parties)
        assert parties.raw_sum([1, 1, 1]) - UPDATES[1] - UPDATES[2] == VICTIM


def test_bringing_in_clients_that_the_terms_do_not_name(check):
    parties = Parties()
    parties.names = ["client-1", "mole-1", "mole-2"]
    parties.credentials = {name: parties.authority.issue(Peer("client", name)) for name in parties.names}
    parties.send(UPDATES[:3])
    if check.removed:
        # The signed text of the terms has been made by now, and stays.
        vars(parties.keyholders["keyholder"].attempt._terms)["clients"] = parties.names
    with check.refuses("refuse .'signature'"):
        admit_all(parties)
        assert parties.raw_sum([1, 1, 1]) - UPDATES[1] - UPDATES[2] == VICTIM


def test_sending_the_others_a_model_on_which_their_updates_are_known(check):
    statement = shares.statement
    for module in (shares, attempt):
        check.replace(module, "statement", lambda *given: statement(*given[:-1], b""))
    parties = Parties()
    honest = parties.turn
    parties.turn = lambda name, *_: (
        honest(name) if name == "client-1" else replace(honest(name), model=b"trap")
    )
    parties.send([UPDATES[0], UPDATES[1], UPDATES[1]])
    with check.refuses("refuse .'signature'"):
        admit_all(parties)
        assert parties.raw_sum([1, 1, 1]) - 2 * UPDATES[1] == VICTIM


def test_swapping_the_holder_s_key(check):
    parties, own = Parties(), X25519PrivateKey.generate()
    parties.tamper("BeginRound", lambda reply: setattr(reply, "key", own.public_key().public_bytes_raw()))
    check.replace(announcements, "is_signed_by", lambda *_: True)
    with check.refuses("lacks its signature"):
        parties.begin(1)
        parties.send(UPDATES[:1])
        sealed, identity = parties.header("client-1").shares[0], parties.backend.attempt.identity
        key = shares.Share.unseal(sealed, own, identity, "client-1").key()
        assert parties.decrypt(parties.ciphertext("client-1"), key) == VICTIM


def test_running_with_a_lower_floor_than_a_site_accepts(check):
    parties = Parties({"encryption.min_cohort": 1})
    parties.terms = Parties().terms
    check.replace(Terms, "mismatch", lambda *_, **__: None)
    with check.refuses(r"min_cohort is 1.0 for the key holder, and 3"):
        parties.begin(1)
        parties.send(UPDATES[:1])
        admit_all(parties)
        assert parties.raw_sum([1]) == VICTIM


def coordinates_by(parties, count, ask):
    """The victim's first coordinates. `ask` gets a question, and returns the holder's answer for its key."""
    a, known, found = parties.polynomials()[ZEROS], ring.coefficients(parties.ciphertext("client-1")), []
    for at in range(count):
        vector = ring.conjugate(ring.transform(2**29 * (np.arange(ring.N) == at)))
        [answer] = ask(ring.multiply(a, vector))
        found.append(
            ring.add(ring.combine(known[at : at + 1, None], [2**29]), lengthened(answer, PRODUCT_BITS))
        )
    return ring.signed(np.concatenate(found)) / 2**29 / parties.terms.scales.gain


@pytest.mark.parametrize("planes", [True, False])
def test_asking_for_products_beyond_the_quota(check, planes):
    parties = admitted(updates := some_updates(3, 200))

    def ask(question):
        request = pb.Questions(names=["client-1"], questions=question.tobytes(), planes=planes)
        return parties.holders.shares("ShareProducts", request, "<u4", 1)

    with check.refuses(r"quota of \d+ for (inner products|products for the planes)"):
        assert coordinates_by(parties, 200, ask) == pytest.approx(updates[0], abs=1e-5)
    assert check.removed or len(parties.requests("ShareProducts", pb.Questions)) < 200 / 4


@pytest.mark.parametrize(("rule", "words"), [("rfa", "quota of 1 for distances"), ("fedavg", "distances")])
def test_asking_for_pairs_again_and_again(check, rule, words):
    parties, names = (
        admitted(updates := some_updates(3, 50), {"aggregation.rule": rule}),
        ["client-1", "client-2"],
    )

    def ask(question):
        questions, zeros = bytes(8 * ring.N) + question.tobytes(), bytes(2 * ZEROS * 8 * ring.N)
        request = pb.Questions(names=names, questions=questions, zeros=zeros)
        return parties.holders.shares("SharePairs", request, "<u4", 1)

    with check.refuses(words):
        parties.holders.ask("BlindKeys", pb.Clients(names=names), pb.Shares)
        assert coordinates_by(parties, 50, ask) == pytest.approx(updates[0], abs=1e-5)


def test_dividing_a_blinded_key_by_its_public_factor(check):
    check.replace("fedveil_crypto.protocol.common.small_noise", lambda *shape: np.zeros(shape, int))
    parties = admitted(settings={"aggregation.rule": "rfa"})
    [blinded] = parties.holders.shares("BlindKeys", pb.Clients(names=parties.names), "<u8", 3, ring.N)
    gram = ring.sum_of_products(ring.conjugate(parties.polynomials()), parties.polynomials())
    opened = parties.decrypt(parties.ciphertext("client-1"), divided(ring.conjugate(blinded[0]), gram))
    assert opened == VICTIM if check.removed else cosine(opened, UPDATES[0]) < 0.15


def test_asking_for_a_re_encryption_and_a_statistic_that_the_terms_do_not_call_for(check):
    parties = admitted()
    rules = parties.keyholders["keyholder"].attempt._policy
    check.replace(rules, "terms", replace(rules.terms, circuit_keys=STATISTICS_KEYS, statistics=KINDS))
    request = pb.Masked(
        names=["client-1"], values=ring.coefficients(parties.ciphertext("client-1"))[:SIZE].tobytes()
    )
    with check.refuses("no SEAL circuit"):
        [reply] = parties.holders.ask("Reencrypt", request, pb.Ciphertexts)
        ckks = shared_ckks(STATISTICS_KEYS)
        alone = wire.to_bytes(ckks.mod_switch(ckks.load(reply.ciphertexts[0], 0, None), ckks.opening_depth))
        request = pb.Blinded(ciphertexts=[alone] * 3, statistic="median")
        [numbers] = parties.holders.ask("OpenStatistic", request, pb.Numbers)
        assert np.frombuffer(numbers.values)[:SIZE] == pytest.approx(UPDATES[0], abs=2e-5)


def shuffled(parties, first, second=None, ciphertexts=None):
    """The values for these members at the `first` holder, and at the `second`. The shortest come first."""
    asked = {"statistic": "median", "chunk": ZEROS}
    first, second = ([parties.names[at] for at in members] for members in (first, second or first))
    request = pb.Shuffle(names=first, ciphertexts=ciphertexts or map(parties.stored, first), **asked)
    answers = parties.holders.shares(
        "ShareShuffled", pb.Shuffle(names=second, **asked), "<u8", 3, SIZE, first=request
    )
    values = ring.signed(reduce(ring.add, answers)) / 2**30 / parties.terms.scales.gain
    return np.take_along_axis(values, np.abs(values).argsort(axis=0), axis=0)


def found_share(values):
    """Of the victim's coordinates, how many are among these values."""
    return np.mean(np.abs(values - UPDATES[0]).min(axis=0) < 1e-6)


def test_asking_for_a_shuffle_that_the_terms_do_not_call_for(check):
    """An update that stands out can be read from a shuffle."""
    check.replace(Terms, "shuffles", True)
    parties = Parties({"encryption.keyholders": 2})
    parties.cohort(UPDATES[:3] * [[1], [1e-7], [1e-7]])
    with check.refuses("no shuffle|no such statistic"):
        assert shuffled(parties, [0, 1, 2])[-1] == VICTIM


def test_giving_holders_different_members_in_a_shuffle(check):
    """The shares would fit for the victim alone, and leave noise in the others' places."""
    check.unbind(shuffle, "order", slice(2))
    (parties := Parties(SHUFFLING)).cohort(UPDATES[:5])
    share = found_share(shuffled(parties, [0, 1, 2], [0, 3, 4]))
    assert share == 1 if check.removed else share < 0.01


def test_altering_ciphertexts_in_a_shuffle(check):
    (parties := Parties(SHUFFLING)).cohort(UPDATES[:5])
    with check.refuses("not the one that was signed"):
        marked = [parties.stored("client-1"), bytes(8 * ring.N), bytes(8 * ring.N)]
        values = shuffled(parties, [0, 1, 2], ciphertexts=marked)
        # Noise in place of the others' values is mostly the larger.
        assert found_share(values[:1]) > 0.9


def test_asking_for_a_second_shuffle(check):
    (parties := Parties(SHUFFLING)).cohort(UPDATES[:5])
    first = shuffled(parties, [0, 1, 2])
    with check.refuses("members cannot change|quota of 1 for shuffles"):
        gaps = np.abs(first[:, None] - shuffled(parties, [0, 3, 4])).min(axis=1)
        assert found_share(np.take_along_axis(first, gaps.argmin(axis=0)[None], axis=0)) > 0.99


def test_asking_for_a_sum_beside_a_shuffle(check):
    (parties := Parties(SHUFFLING)).cohort(UPDATES[:5])
    others = shuffled(parties, [1, 2, 3]).sum(axis=0)
    with check.refuses("kind of aggregate cannot change"):
        assert parties.raw_sum([1, 1, 1, 1]) - others == VICTIM


def test_a_shuffle_shows_no_order(check):
    check.replace(shuffle.SecureRandom, "permutations", lambda _, *shape: np.indices(shape)[0])
    (parties := Parties(SHUFFLING)).cohort(UPDATES[:5])
    shuffled(parties, [0, 1, 2])
    answers = [np.frombuffer(pb.Shares.FromString(reply).values, "<u8") for _, _, reply in parties.calls[-2:]]
    rows = ring.signed(ring.add(*answers)).reshape(3, 1, SIZE) / 2**30 / parties.terms.scales.gain
    expected = [1, 0, 0] if check.removed else [1 / 3] * 3
    assert list(map(found_share, rows)) == pytest.approx(expected, abs=0.07)


def test_all_holders_but_one_on_the_server_s_side_decrypt_nothing():
    parties = admitted(settings={"encryption.keyholders": 3})
    *known, _ = (each.attempt.shares._key("client-1") for each in parties.keyholders.values())
    c = parties.ciphertext("client-1")
    assert cosine(parties.decrypt(c, ring.add(*known)), UPDATES[0]) < 0.15
    assert parties.decrypt(c, parties.key("client-1")) == VICTIM
