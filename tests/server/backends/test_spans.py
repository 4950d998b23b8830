"""Work on long uploads is cut into jobs of a few chunks, whose results add up."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from fedveil_bench.bare_round import BareRound
from fedveil_core.config import build_config
from fedveil_core.planes.reduction import squared_distances
from fedveil_crypto.ckks.packing import Layout
from fedveil_crypto.keyholder.decryptor import Decryptor
from fedveil_server.backends.ckks.batches import SENT_CIPHERTEXTS, client_groups

pytestmark = pytest.mark.usefixtures("shared_keys")

SIZE = 2 * 8192 + 7


@pytest.mark.parametrize(("size", "most"), [(5, 1), (8192, 1), (8193, 1), (10 * 8192 - 1, 3), (10**7, 64)])
def test_spans_cover_an_upload_in_order(size, most):
    layout = Layout.flat(4096, size)
    spans = layout.spans(most)
    for part, whole in (("chunks", layout.chunks), ("parameters", size)):
        edges = [getattr(span, part) for span in spans]
        assert [0, *(edge.stop for edge in edges)] == [*(edge.start for edge in edges), whole]
    assert max(span.layout.chunks for span in spans) <= most


def test_a_job_for_a_cluster_is_bounded_and_no_local_worker_is_idle():
    spans = Layout.flat(4096, 10**7).spans(64)
    groups = client_groups(SimpleNamespace(sends_bytes=True, workers=8), 1000, spans, 64)
    assert [client for group in groups for client in group] == list(range(1000))
    assert max(map(len, groups)) * spans[0].layout.chunks <= SENT_CIPHERTEXTS
    local = SimpleNamespace(sends_bytes=False, workers=2)
    assert [len(client_groups(local, 10, some, 64)) for some in (spans, spans[:1])] == [1, 2]


def test_results_in_spans_match_and_reach_the_key_holder_masked(monkeypatch):
    for name in ("backend._PROBED_CHUNKS", "cohort._DISTANCE_CHUNKS", "products._ENCODED_CHUNKS"):
        monkeypatch.setattr(f"fedveil_server.backends.ckks.{name}", 1)
    opened, decrypt = [], Decryptor.decrypt
    monkeypatch.setattr(Decryptor, "decrypt", lambda *given: opened.append(decrypt(*given)) or opened[-1])
    updates, vectors = np.split(np.random.default_rng(0).normal(size=(6, SIZE)) / 100, [4])
    settings = {"clients": 4, "aggregation.rule": "support.rules:Undeclared", "encryption.workers": 0}
    with closing(BareRound(build_config(settings), SIZE)) as bare:
        uploads = [bare.upload(update) for update in updates]
        uploads[3].ciphertexts[1] = b"junk"
        cohort, drops = bare.admit(updates, uploads)
        assert [(name, drop.check) for name, drop in drops.items()] == [("client-4", "form")]
        assert cohort.norms == pytest.approx(np.linalg.norm(updates[:3], axis=1), abs=1e-5)
        assert cohort.squared_distances() == pytest.approx(squared_distances(updates[:3]), abs=1e-4)
        assert cohort.inner_products(vectors) == pytest.approx(updates[:3] @ vectors.T, abs=2e-5)
    assert len(opened) == 3 * 4 + 3 and min(slots.real.std() for slots in opened) > 1e5
