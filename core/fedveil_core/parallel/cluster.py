"""A Dask cluster behind the standard `Executor` interface. Dask is an optional extra, so it loads on use."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from fedveil_core.errors import InputError

if TYPE_CHECKING:
    from distributed import Client


@contextmanager
def dask_client(address: str) -> Iterator["Client"]:
    """Connect to a running scheduler. Timeouts, and the certificates for tls://, come from Dask's config."""
    try:
        import dask.config
        from distributed import Client
    except ImportError as error:
        raise InputError(
            f"a cluster needs Dask ({error}). Install it with: pip install 'dask[distributed]'"
        ) from error
    if not address.strip():
        raise InputError("the scheduler's address is empty. Give one such as tcp://HOST:8786.")
    # Made in two steps, so that one that fails to connect can be closed. Left to the garbage collector, it
    # can deadlock with the start of the next client.
    client = Client.__new__(Client)
    try:
        Client.__init__(client, address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        with suppress(Exception):
            client.close()
        advice = (
            "Check the address, and the certificates under distributed.comm.tls in Dask's config."
            if address.startswith("tls://")
            else "Give the address that `dask scheduler` printed, such as tcp://HOST:8786."
        )
        raise InputError(f'cannot reach a Dask scheduler at "{address}": {error}\n{advice}') from error
    try:
        # Each job carries its own ciphertexts, so Dask's advice on large tasks does not apply.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            yield client
    finally:
        client.close()


@contextmanager
def cluster_pool(
    address: str,
    initializer: Callable[[], object] | None = None,
    files: Mapping[str, bytes] | None = None,
) -> Iterator[Executor]:
    """Yield what a `WorkerPool` is locally: each task runs alone in a single-threaded process.

    Every thread of a Dask worker, also of one that joins later, drives a process of its own, so CPU time is
    the task's alone. That process starts in a private folder with `files`, which maps relative paths to
    contents, and first calls `initializer`. The tasks of a lost worker run again on another.
    """
    with dask_client(address) as client:
        from fedveil_core.parallel.cluster_processes import ClusterPool

        with ClusterPool(client, initializer, files or {}) as pool:
            yield pool
