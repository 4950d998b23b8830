"""Parties make their own keys, and accept only the roster whose fingerprint they were given."""

import datetime
import json
import shutil
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
from typer.testing import CliRunner

import fedveil
from fedveil._cli import app
from fedveil._deploy.enrolment import accept, request
from fedveil._deploy.inspection import inspect
from fedveil._deploy.kit import using_kit
from fedveil._deploy.roster import Roster
from fedveil._parties.private_files import load_credentials
from fedveil._run.run_folder import stored_config, stored_schema
from fedveil_core.config import read_toml
from fedveil_core.data.tables.records import Dialect
from fedveil_crypto.pki.certificates import Authority
from fedveil_proto import fedveil_pb2 as pb
from fedveil_proto.transport.channels import GrpcLink, serving
from fedveil_proto.transport.errors import Refused, Untrusted
from fedveil_proto.transport.service import KEYHOLDER, SERVER, Peer, Service
from support.by_hand import Parties, some_updates
from support.enrolling import PARTIES, SITES, Consortium
from support.mock_server import announced_by, mock_server
from support.parties import LIMIT, edit_config, make_kits

PRIVATE = {"dp.mechanism": "update", "dp.epsilon": 2.0}


@pytest.fixture
def group(tmp_path):
    return Consortium(tmp_path, PRIVATE)


@pytest.fixture
def authority(monkeypatch):
    """That of a provisioner who keeps its key."""
    kept = Authority()
    monkeypatch.setattr("fedveil._deploy.provision.Authority", lambda **_: kept)
    return kept


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refused_by_every_site(group, kits, fingerprint, complaint):
    for name in SITES:
        before = files_in(group / name)
        with pytest.raises(fedveil.InputError, match=complaint):
            accept(kits / name, group / name, fingerprint)
        assert files_in(group / name) == before


@pytest.mark.parametrize("swap", ["holder", "server", "site", "floor", "epsilon", "encryption", "schema"])
def test_every_site_refuses_another_roster_than_the_agreed_one(group, swap):
    _, agreed = group.provision()
    requests = group.requests()
    if name := {"holder": "notary", "server": "hub", "site": "west"}.get(swap):
        role = {"holder": "keyholder", "site": "client"}.get(swap, swap)
        shutil.copy(request(name, role, group / "the provisioner's own"), requests / f"{name}.pem")
    settings = {
        "floor": {"encryption.min_cohort": 1},
        "epsilon": {"dp.epsilon": 8.0},
        "encryption": {"encryption.scheme": "none"},
        "schema": {"seed": 1},
    }
    kits, _ = group.provision(settings=settings.get(swap), requests=requests)
    refused_by_every_site(group, kits, agreed, "fingerprint mismatch")


def test_no_second_certificate_hides_behind_the_agreed_fingerprint(group):
    kits, agreed = group.provision()
    for name in SITES:
        roster = json.loads((path := kits / name / "roster.json").read_text())
        roster["parties"][0]["certificate"] += (kits / name / "authority.pem").read_text()
        path.write_text(json.dumps(roster))
    refused_by_every_site(group, kits, agreed, "other text beside it")


def test_a_holder_takes_no_signature_of_a_site_that_the_provisioner_made_up():
    parties = Parties()
    roster = {Peer("client", name): each.certificate for name, each in parties.credentials.items()}
    own = parties.keyholders["keyholder"]._credentials
    parties.keyholders["keyholder"]._credentials = replace(own, roster=roster | {KEYHOLDER: own.certificate})
    parties.begin(1)
    parties.credentials["client-2"] = parties.authority.issue(Peer("client", "client-2"))
    parties.send(some_updates())
    assert parties.freeze() == {"client-2": "signature"}


def test_a_holder_refuses_a_roster_that_has_another_key_under_its_name(group):
    requests = group.requests()
    shutil.copy(request("notary", "keyholder", group / "the provisioner's own"), requests / "notary.pem")
    with pytest.raises(fedveil.InputError, match="the private key belongs to another certificate"):
        group.accept(*group.provision(requests=requests), ["notary"])


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('scheme = "ckks"', 'scheme = "none"', 'encryption.scheme = "none", where the roster has .* "ckks"'),
        (
            'scheme = "ckks"',
            'scheme = "ckks"\nmin_cohort = 1',
            "where the roster has no encryption.min_cohort",
        ),
        ("epsilon = 2.0", "epsilon = 50.0", "dp.epsilon = 50"),
        ("rounds = 3", "rounds = 30", "rounds = 30"),
        ('name = "quadratic"', 'name = "os:system"', "model.name"),
        ("[data]", '[data]\npath = "payroll.csv"', "sets data.path"),
        ("[data]", '[data]\nsheet = "Staff"', "sets data.sheet"),
        ('decimal = "auto"', 'decimal = "comma"', "sets data.decimal"),
        ("[encryption]", '[encryption]\nscheduler = "tcp://127.0.0.1:1"', "encryption.scheduler"),
        ("rounds = 3", 'rounds = 3\ntask = "own:loss"', "task"),
        (None, "schema.safetensors", "schema.safetensors is another"),
        (None, "needs.json", "needs.json is another"),
    ],
)
def test_every_site_refuses_other_terms_beside_the_agreed_roster(group, old, new, complaint):
    kits, agreed = group.provision()
    other = None if old else group.provision(settings={"seed": 1})[0] / "north" / new
    for name in SITES:
        if old:
            edit_config(kits / name, old, new)
        else:
            (kits / name / new).write_bytes(other.read_bytes() if other.exists() else b"{}")
    refused_by_every_site(group, kits, agreed, f"departs from its own roster.*{complaint}")
    assert "departs from the roster" in inspect(kits / "north")["warnings"][0]


@pytest.mark.parametrize("change", [{"dialect": Dialect(sheet="Staff")}, {"frame_columns": ("b", "a")}])
def test_no_schema_tells_a_site_how_to_read_its_files_behind_the_fingerprint(group, change):
    kits, agreed = group.provision()
    for name in SITES:
        (kits / name / "schema.safetensors").write_bytes(
            replace(stored_schema(kits / name), **change).to_bytes()
        )
    refused_by_every_site(group, kits, agreed, "schema.safetensors is another")


def test_only_the_site_says_which_rows_it_trains_on(tmp_path):
    (table := tmp_path / "rows.csv").write_text("a,y\n" + "".join(f"{n}.5,{n % 2}\n" for n in range(40)))
    data = {"name": "table", "path": str(table), "label": "y", "partition": "cluster"}
    group = Consortium(tmp_path, {"data": data | {"sites": dict.fromkeys(SITES, str(table))}})
    kits, fingerprint = group.provision()
    shutil.copy(kits / "hub/validation.safetensors", kits / "north/rows.safetensors")
    group.accept(kits, fingerprint)
    with pytest.raises(fedveil.InputError, match="north has no rows"):
        fedveil.join(group / "north")


def test_no_site_trains_for_a_holder_that_only_the_provisioners_authority_vouches_for(group, authority):
    group.enrol()
    word = announced_by(group / "hub", authority.issue(KEYHOLDER))
    with mock_server(group / "hub", [1], [word]) as uploads:
        for name in SITES:
            with pytest.raises(fedveil.FedveilError, match="lacks its signature; nothing was encrypted"):
                fedveil.join(group / name)
            assert not (group / name / "privacy.json").exists()
        assert not uploads
    with mock_server(
        group / "hub", [1], [announced_by(group / "hub", load_credentials(group / "notary"))]
    ) as uploads:
        fedveil.join(group / "north")
    assert len(uploads) == 1


def test_new_holders_get_no_second_update_and_no_new_budget(tmp_path):
    group = Consortium(tmp_path, PRIVATE | {"dp.noise_at": "keyholder", "dp.releases": 2})
    answers = []
    for holder, number in (("notary", 1), ("notary2", 1), ("notary2", 2), ("notary3", 3)):
        group.enrol(["hub", holder, *SITES])
        word = announced_by(group / "hub", load_credentials(group / holder), round_number=number)
        with mock_server(group / "hub", [number], [word]) as uploads:
            fedveil.join(group / "north")
        answers += [
            (pb.Upload.Declined.Name(envelope.declined), bool(update)) for envelope, update in uploads
        ]
    assert answers == [("NO", True), ("OTHER_HOLDERS", False), ("NO", True), ("BUDGET_SPENT", False)]


def test_tls_admits_no_other_certificate_of_the_provisioners_authority(group, authority):
    group.enrol()
    service = Service("Federation", "client", dict.fromkeys(("NextTask", "Submit")))

    def check(server, client):
        with (
            serving(service, "127.0.0.1:0", server, peers=1) as port,
            closing(GrpcLink(f"127.0.0.1:{port}", SERVER, client, timeout=LIMIT)) as link,
        ):
            link.check()

    with using_kit(group / "hub", "server") as hub, using_kit(group / "north", "client") as north:
        check(hub.credentials, north.credentials)
        with pytest.raises(Untrusted, match="certificate mismatch"):
            check(authority.issue(SERVER), north.credentials)
        for name in ("north", "west"):
            with pytest.raises(Refused, match="not on the callee's roster"):
                check(hub.credentials, authority.issue(Peer("client", name)))


def test_a_site_takes_no_seed_key_or_ledger_from_the_provisioner(group):
    kits, fingerprint = group.provision()
    key = (group / "north/key.pem").read_bytes()
    for planted in ("key.pem", "privacy.json", "answered.json", "model.safetensors"):
        (kits / "north" / planted).write_text("{}")
    accept(kits / "north", group / "north", f" {fingerprint.upper().replace('-', ' ')}\n")
    assert (group / "north/key.pem").read_bytes() == key
    assert not any(
        (group / "north" / name).exists() for name in ("privacy.json", "answered.json", "model.safetensors")
    )
    assert read_toml(group / "north/config.toml")["seed"] != read_toml(kits / "north/config.toml")["seed"]
    with pytest.raises(fedveil.InputError, match="Give all of it"):
        accept(kits / "east", group / "east", fingerprint[:11])
    with pytest.raises(fedveil.InputError, match="fedveil accept"):
        fedveil.join(kits / "east")


@pytest.mark.parametrize("address", ["server.example:7443", "192.0.2.1:7443", "0.0.0.0:7443"])
@pytest.mark.parametrize("party", ["server", "keyholder"])
def test_keys_are_made_in_one_place_only_for_loopback(tmp_path, party, address):
    with pytest.raises(fedveil.InputError, match=r"(?s)fedveil request.*--requests.*fedveil accept"):
        make_kits(tmp_path / "kits", {"encryption.scheme": "ckks", f"network.{party}": address})
    assert not (tmp_path / "kits").exists()


def test_requests_as_people_send_them_give_the_same_roster(group):
    _, clean = group.provision()
    requests = group.requests()
    for name, encoding in (("north", "utf-16"), ("east", "utf-8-sig")):
        text = (requests / f"{name}.pem").read_text()
        (requests / f"{name}.pem").write_text(f"Our request:\n{text}", encoding, newline="\r\n")
    shutil.copy(requests / "hub.pem", requests / "request (1).PEM")
    (requests / "._south.pem").write_bytes(b"\0\5\x16\7")
    assert group.provision(requests=requests)[1] == clean


def test_a_folder_of_requests_that_cannot_be_right_is_refused(group):
    def refusal(content=None, names=PARTIES, **settings):
        requests = group.requests(names)
        if content is not None:
            (requests / "other.pem").write_bytes(content)
        with pytest.raises(fedveil.InputError) as error:
            group.provision(requests=requests, settings=settings)
        return str(error.value)

    assert "0 servers" in refusal(names=PARTIES[1:])
    assert "2 key holders" in refusal(names=[*PARTIES, "notary2"])
    assert "holds a private key" in refusal((group / "north/key.pem").read_bytes())
    assert "no certificate request" in refusal(b"hello")
    own = request("north", "client", group / "again").read_bytes()
    assert "one request for each party" in refusal(own)
    assert "damaged" in refusal(own[:60] + own[60:70].swapcase() + own[70:])
    with pytest.raises(fedveil.InputError, match="only one has south"):
        group.provision(settings={"names": ["east", "north"]})
    for name, role in (("../up", "client"), ("server", "client"), ("north", "probe")):
        with pytest.raises(fedveil.InputError, match=r"the name|the role"):
            request(name, role, group / "refused")
    with pytest.raises(fedveil.InputError, match="never overwritten"):
        request("north", "client", group / "north")


def test_a_new_roster_changes_the_parties_and_never_a_sites_budget(group):
    sampled = {"participation": 0.75, "rounds": 20}
    group.enrol(four := [*PARTIES, "west"], sampled)
    edit_config(group / "north", "epsilon = 2.0", "epsilon = 1.0")
    five = [*four, "centre"]
    for settings, complaint in (
        ({"dp.epsilon": 4.0}, "dp.epsilon = 4"),
        ({"rounds": 40}, "rounds = 40"),
        ({"seed": 1}, "another schema"),
        ({}, "dp.releases = 15"),
    ):
        refused_by_every_site(group, *group.provision(five, sampled | settings), complaint)
    group.enrol(five, sampled | {"dp.releases": 15})
    config = stored_config(group / "north")
    assert (config.clients, config.releases, config.dp.epsilon) == (5, 15, 1)

    shutil.rmtree(group / "west")
    refused_by_every_site(group, *group.provision(five, sampled | {"dp.releases": 15}), "west has a new key")


def test_certificates_warn_expire_and_are_renewed_under_the_same_fingerprint(group, monkeypatch, caplog):
    fingerprint = Roster.read(group.enrol(days=10) / "north").fingerprint
    with using_kit(group / "north", "client"):
        assert "certificate expires on" in caplog.text

    past = partial(Authority, now=datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=400))
    with monkeypatch.context() as patch:
        patch.setattr("fedveil._deploy.provision.Authority", past)
        patch.setattr("fedveil._deploy.kit.identify", lambda *_: Peer("client", "north"))
        group.accept(*group.provision(), ["north"])
    with pytest.raises(fedveil.InputError, match=r"has expired.*renew the certificates"):
        fedveil.join(group / "north")
    assert "expired on" in inspect(group / "north")["warnings"][0]
    old, service = past(), Service("Federation", "client", dict.fromkeys(("NextTask", "Submit")))
    with (
        serving(service, "127.0.0.1:0", old.issue(SERVER), peers=1) as port,
        closing(GrpcLink(f"127.0.0.1:{port}", SERVER, old.issue(Peer("client", "a")), timeout=LIMIT)) as link,
        pytest.raises(Untrusted, match="has expired"),
    ):
        link.check()

    caplog.clear()
    group.accept(group.provision()[0], fingerprint)
    with using_kit(group / "north", "client"):
        assert not caplog.text


def test_inspect_says_what_leaves_who_could_read_it_and_at_what_epsilon(group, tmp_path):
    kits, fingerprint = group.provision()

    def printed(kit, *options):
        return " ".join(
            CliRunner().invoke(app, ["inspect", str(kit), *options], catch_exceptions=False).output.split()
        )

    for name in PARTIES:
        facts = json.loads(printed(kits / name, "--json"))
        assert (facts["party"], facts["fingerprint"], facts["warnings"]) == (name, fingerprint, [])
        assert [party["name"] for party in facts["roster"]] == list(PARTIES) and 1.95 < facts["epsilon"] <= 2
    text = printed(kits / "north")
    for phrase in (
        fingerprint,
        "No row is sent",
        "It is encrypted, with noise",
        "together can read",
        "δ = 1e-05",
    ):
        assert phrase in text
    edit_config(kits / "north", 'scheme = "ckks"', 'scheme = "none"')
    assert "NOT encrypted" in printed(kits / "north") and "where the roster has" in printed(kits / "north")
    assert "Only fedveil" in text and "single update" not in text
    edit_config(kits / "east", 'name = "quadratic"', 'name = "own:model"')
    assert 'imports and runs model.name = "own:model"' in printed(kits / "east")
    scored = {"aggregation.rule": "fbs", "dp.mechanism": "none"}
    assert "most of a small model's update" in printed(group.provision(settings=scored)[0] / "north")
    text = printed(make_kits(tmp_path / "trial") / "client-1")
    assert "made every party's private key" in text and "there is no ε" in text
