import pytest

from fedveil_client.key_history import KeyHistory
from fedveil_core.errors import FedveilError, InputError
from fedveil_proto.fedveil_pb2 import KeyScope


def key(run, first, last):
    return KeyScope(run=run, first_round=first, last_round=last)


@pytest.mark.parametrize("round_number", [2, 5])
def test_a_key_is_refused_outside_its_rounds(round_number):
    with pytest.raises(
        FedveilError, match=f"serves rounds 3 to 4, and the server asks for round {round_number}"
    ):
        KeyHistory().advance(key(b"a", 3, 4), round_number)


def test_a_key_that_was_rotated_out_stays_out_across_restarts(tmp_path):
    path = tmp_path / "history"
    history = KeyHistory(path)
    history.advance(key(b"a", 1, 2), 2)
    history.advance(key(b"a", 3, 4), 4)
    for client in (history, KeyHistory(path)):
        client.advance(key(b"a", 3, 4), 3)
        with pytest.raises(FedveilError, match=r"which this client is past.*\n.*delete .*history"):
            client.advance(key(b"a", 1, 2), 2)
    path.unlink()
    KeyHistory(path).advance(key(b"a", 1, 2), 2)


def test_a_new_run_starts_afresh_and_one_that_was_left_or_finished_is_closed(tmp_path):
    history = KeyHistory(tmp_path / "history")
    history.advance(key(b"left", 3, 4), 3)
    history.advance(key(b"finished", 1, 2), 1)
    history.end_run()
    history = KeyHistory(tmp_path / "history")
    history.advance(key(b"new", 1, 2), 1)
    for run in (b"left", b"finished"):
        with pytest.raises(FedveilError, match="an earlier run"):
            history.advance(key(run, 1, 4), 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is damaged"),
        ('{"format": 1, "run": null, "first_round": "3", "past_runs": []}', "damaged at first_round"),
        ('{"format": 1, "run": null, "first_round": 3, "past_runs": ["AB "]}', "damaged at past_runs"),
        ('{"format": 2}', "Upgrade fedveil"),
    ],
)
def test_a_history_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path, content, message):
    (tmp_path / "history").write_text(content)
    with pytest.raises(InputError, match=message):
        KeyHistory(tmp_path / "history")
