import numpy as np
import pytest

from fedveil_core.config import build_config
from fedveil_core.errors import InputError
from fedveil_core.parallel.cluster import cluster_pool
from support.dask_cluster import dask_cluster  # noqa: F401
from support.harness import Trial

SETTINGS = {
    "aggregation.rule": "fbs",
    "planes.disclosure": "rows",
    "data.name": "synthetic",
    "data.partition": "iid",
    "clients": 3,
}


def test_an_encrypted_round_on_dask_workers_matches_its_plaintext_twin(tmp_path, shared_keys, dask_cluster):  # noqa: F811
    remote = {"encryption.scheduler": dask_cluster.scheduler_address, "encryption.workers": 2}
    encrypted = Trial(tmp_path, {**SETTINGS, **remote}).run()
    plain = Trial(tmp_path, {**SETTINGS, "encryption.scheme": "none"}).run()
    assert np.abs(encrypted.model - plain.model).max() < 1e-4
    assert encrypted.records[0]["kept"] is None
    assert encrypted.records[0]["peak_memory"]["workers"] > 0


def test_a_cluster_on_another_machine_needs_tls():
    with pytest.raises(InputError, match="tls://"):
        build_config({"encryption.scheduler": "tcp://cluster.example:8786"})


@pytest.mark.filterwarnings("error:Sending large graph")
def test_a_job_with_many_ciphertexts_draws_no_warning_from_dask(dask_cluster):  # noqa: F811
    with cluster_pool(dask_cluster.scheduler_address) as pool:
        assert pool.submit(len, bytes(12_000_000)).result(120) == 12_000_000
