import os

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")

# Small models are slower on several threads, and tests start processes of their own.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDVEIL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def shared_keys(monkeypatch):
    """Key holders in this process take the tests' shared key pairs."""
    from support.harness import shared_decryptor

    monkeypatch.setattr("fedveil_crypto.keyholder.assembly.Decryptor", shared_decryptor)


@pytest.fixture(scope="module")
def short_proofs():
    """Proofs in this process have two repeats in place of nine. A forgery then passes once in 2³⁰."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedveil_crypto.threshold.proofs.REPEATS", 2)
        yield


@pytest.fixture
def even_factors(monkeypatch):
    """Admission in this process draws even secret factors: the luck that half a polynomial needs to pass."""
    from fedveil_crypto.protocol import admission

    integers = admission._random.integers
    monkeypatch.setattr(admission._random, "integers", lambda *arguments: integers(*arguments) // 2 * 2)
