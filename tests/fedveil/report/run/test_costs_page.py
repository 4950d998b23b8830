import pytest

from fedveil._report import units, write_report
from support.report_folders import Parsed, three_rounds, write_run

CKKS = {"encryption": {"scheme": "ckks"}}


def encrypted_rounds():
    """In a round, the server computes for 6 s, the key holder for 2 s, and three clients for 1 s each, half
    of it training. 3 MB are sent, and in the first round 90 MB of keys besides."""
    records = three_rounds()
    for record in records:
        keys = 90_000_000 * (record["round"] == 1)
        cpu = {name: {"training": 0.5, "encryption": 0.5} for name in record["clients"]}
        cpu |= {"server": {"planes": 6.0}, "keyholder": {"planes": 2.0}}
        wall = cpu | {"server": {"planes": 6.0, "waiting": 4.0}}
        record.update(
            cpu_seconds=cpu, seconds=wall, wall_seconds=10.0, key_bytes=keys, expansion=50.0, protocol=2
        )
        record["bytes"]["keyholder->server"] = 500_000 + keys
        for entry in record["clients"].values():
            entry["bytes_up"] = 200_000
    return records


def report(folder, records, **options):
    return Parsed(write_report(write_run(folder, records, config=CKKS, **options)))


def test_the_page_opens_with_the_multiples_of_the_twin_and_who_paid(tmp_path):
    twin = {
        "rounds": 1,
        "seconds": 1.0,
        "cpu_seconds": {"clients": {"training": 1.5}, "server": {"planes": 0.1}},
        "bytes": {"client->server": 11_000, "server->client": 22_000},
    }
    page = report(tmp_path, encrypted_rounds(), summary={"plaintext_twin": twin})
    # Of the added 28.2 s, the server has 17.7 s, the key holder 6 s, and the clients 4.5 s.
    assert (
        "Encryption made this run take 6.9× the CPU time (33.0 s instead of 4.80 s) and send 1,000× the "
        "bytes (99.0 MB instead of 99.0 kB); the server paid 63% of the added time, the key holder 21% and "
        "the clients 16%."
    ) in page.text
    assert "On the clock, the rounds took 10× as long (30.0 s instead of 3.00 s)" in page.text
    assert "It played 1 of the 3 rounds, and is scaled up" in page.text
    assert ["server", "18.0 s", "0.30 s", "62.8%", "1.5 MB", "97.5 MB"] in [row[:6] for row in page.rows]
    bars = page.figures["Time and traffic with and without encryption"]["data"]
    assert all("scaled from 1 round" in bar["y"][1] for bar in bars)
    totals = [
        [sum(bar["x"][at] for bar in bars if bar.get("xaxis", "x") == axis) for at in (0, 1)]
        for axis in ("x", "x2")
    ]
    assert totals == [pytest.approx([33, 4.8]), [99_000_000, 99_000]]
    own, plain = page.widgets["projection"]["rows"]
    assert (own["compute"], own["bytes"], own["trips"], plain["bytes"]) == (9, 33e6, 8, 33_000)


@pytest.mark.parametrize(
    ("dp", "training", "share"),
    [
        ({}, 0.1, "15.8%"),
        ({}, 9.0, "15.8%"),
        ({"mechanism": "update", "sigma": 8.0}, 9.0, "15.8%"),
        ({"mechanism": "dp-sgd", "sigma": 8.0}, 1.0, "20.0%"),
    ],
)
def test_clients_pay_for_encryption_however_long_the_twin_trained(tmp_path, dp, training, share):
    twin = {"rounds": 1, "seconds": 1.0, "cpu_seconds": {"clients": {"training": training}}, "bytes": {}}
    write_run(tmp_path, encrypted_rounds(), config=CKKS | {"dp": dp}, summary={"plaintext_twin": twin})
    # The others add 24 s, encryption 4.5 s, and DP-SGD 1.5 s.
    assert next(row for row in Parsed(write_report(tmp_path)).rows if row[0] == "clients")[3] == share


def test_keys_are_a_part_of_an_average_round(tmp_path):
    rows = report(tmp_path, encrypted_rounds()).rows
    assert ["all links", "99.0 MB", "33.0 MB"] in rows and [
        "of which public keys",
        "90.0 MB",
        "30.0 MB",
    ] in rows


@pytest.mark.parametrize("finished", [True, False])
def test_without_a_twin_the_plain_run_is_estimated_and_called_so(tmp_path, finished):
    page = report(tmp_path, encrypted_rounds(), summary={"parameters": 1000}, finished=finished)
    assert "By an estimate, encryption made this run" in page.text
    # Nine turns of training, each with 4 kB down and 4 kB up.
    assert "up to 7.3× the CPU time (33.0 s instead of 4.50 s)" in page.text
    assert "(99.0 MB instead of 72.0 kB)" in page.text
    assert "added time" not in page.text


def test_a_deployed_server_estimates_from_its_wait_and_claims_no_time_of_its_clients(tmp_path):
    records = encrypted_rounds()
    for record in records:
        for name in record["clients"]:
            del record["seconds"][name], record["cpu_seconds"][name]
    (tmp_path / "deployed.json").write_text('{"format": 1}')
    page = report(tmp_path, records)
    assert "at least 5.0× the wall time (30.0 s instead of 6.00 s)" in page.text
    assert "none of its clients' rows" in page.text and "known only to the simulator, and" not in page.text
    assert "seed = 0" not in page.text and "seed 0" not in page.text
    assert ["clients", "not known", "6.0 MB", "1.5 MB"] in [row[:4] for row in page.rows]


@pytest.mark.parametrize(
    ("amount", "base", "text"), [(1.04, 1, "1.0×"), (9.96, 1, "10×"), (12345, 1, "12,300×"), (1, 0, "–")]
)
def test_a_multiple_has_at_most_three_digits(amount, base, text):
    assert units.multiple(amount, base) == text
