import pytest

from support.parties import make_kits, run_party


class Built(Exception):
    """Stops a server before it listens, with the secret of its first round."""


def test_a_deployed_servers_secret_does_not_follow_from_its_kit(tmp_path, monkeypatch):
    def stop(server, *_):
        server.coordinator.close()
        raise Built(server.context_for(server.initial_model, 1).secret)

    monkeypatch.setattr("fedveil._deploy.server.serve_rounds", stop)
    kits, secrets = make_kits(tmp_path / "kits", {"encryption.scheme": "none"}), set()
    for _ in range(2):
        with pytest.raises(Built) as stopped:
            run_party(kits / "server")
        secrets.add(stopped.value.args[0])
    assert len(secrets) == 2 and min(secrets) > 2**128
