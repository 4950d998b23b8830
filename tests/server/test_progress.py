"""A long round says which phase it is in, and how far."""

import pytest

from fedveil_server import progress
from fedveil_server.backends.ckks.keyholder_client import KeyHolderClient
from support.harness import Trial
from support.parties import until

TWO_CHUNKS = {"clients": 2, "model.name": "mlp", "model.hidden": 300}


@pytest.mark.usefixtures("shared_keys")
def test_a_round_that_lingers_names_its_phase_and_how_far_it_has_come(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0.005)
    trial, lines = Trial(tmp_path, TWO_CHUNKS), []

    def linger(text):
        until(lambda: any(line.endswith(f" s into round 1: {text}") for line in lines))

    def lingering_step(step=trial.clients["client-2"].step):
        linger("waiting for uploads, 1 of 2")
        return step()

    def lingering_ask(client, method, request, reply, ask=KeyHolderClient.ask):
        if method == "OpenMaskedSum":
            with trial.parties.server.meter.phase("waiting"):
                linger("aggregation, 50%")
        return ask(client, method, request, reply)

    trial.clients["client-2"].step = lingering_step
    monkeypatch.setattr(KeyHolderClient, "ask", lingering_ask)
    with progress.progress_to(lines.append):
        trial.run()
    assert sum(line.endswith("aggregation, 50%") for line in lines) == 1
