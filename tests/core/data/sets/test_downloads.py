import hashlib
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pooch
import pytest

from fedveil_core.config import build_config
from fedveil_core.data.sets import downloads
from fedveil_core.data.sets.downloads import CHECKSUMS, fetch
from fedveil_core.data.sources import load_dataset
from fedveil_core.errors import InputError

FILES = {
    "t10k-images-idx3-ubyte": struct.pack(">4I", 0x803, 2, 1, 1) + bytes([7, 9]),
    "t10k-labels-idx1-ubyte": struct.pack(">2I", 0x801, 2) + bytes([3, 4]),
}


def point_at(monkeypatch, port):
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    monkeypatch.setattr(downloads, "CHECKSUMS", {"mnist": checksums})
    monkeypatch.setattr(downloads, "_URLS", {"mnist": f"http://127.0.0.1:{port}/{{}}"})
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that would have gone by between attempts."""
    seconds = []
    monkeypatch.setattr(pooch.core, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.fixture
def site(monkeypatch):
    state = SimpleNamespace(files=dict(FILES), requests=[], faults=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path[1:])
            fault = state.faults.pop(0) if state.faults else None
            if fault == "hangs up":
                return
            content = state.files.get(self.path[1:], b"")
            self.send_response(503 if fault == "is busy" else 200 if content else 404)
            if fault != "breaks off, with no length stated":
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:5] if fault else content)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, server.server_port)
        yield state
        server.shutdown()


def test_files_are_downloaded_once(site):
    for _ in range(2):
        found = load_dataset(build_config({"data.name": "mnist"}).data)
        assert (found.values.ravel().tolist(), found.labels.tolist()) == ([7, 9], [3, 4])
    assert site.requests == list(FILES)


@pytest.mark.parametrize("fault", ["hangs up", "is busy", "breaks off", "breaks off, with no length stated"])
def test_a_download_is_tried_again_after_a_pause(site, pauses, fault):
    site.faults = [fault] * 3
    assert {path.name: path.read_bytes() for path in fetch("mnist").iterdir()} == FILES
    assert len(site.requests) == 5 and pauses == [1, 2, 3]


def test_a_download_that_always_breaks_off_is_given_up_and_leaves_nothing(site, cache):
    site.faults = ["breaks off"] * 10
    with pytest.raises(InputError, match="Connection broken"):
        fetch("mnist")
    assert len(site.requests) == 4 and not list((cache / "mnist").iterdir())


def test_progress_is_shown_on_standard_error(site, capsys):
    fetch("mnist")
    printed = capsys.readouterr()
    assert printed.out == "" and "100%" in printed.err and "18.0/18.0" in printed.err


def test_a_damaged_cached_file_is_downloaded_again(site):
    damaged = fetch("mnist") / "t10k-labels-idx1-ubyte"
    damaged.write_bytes(b"junk")
    fetch("mnist")
    assert damaged.read_bytes() == FILES[damaged.name] and len(site.requests) == 3


def test_a_download_with_another_checksum_is_discarded(site, cache):
    site.files["t10k-images-idx3-ubyte"] += b"!"
    with pytest.raises(InputError, match="SHA256 hash"):
        fetch("mnist")
    assert not list((cache / "mnist").iterdir())


def test_the_servers_refusal_is_reported(site):
    site.files.clear()
    with pytest.raises(InputError, match="404 Client Error"):
        fetch("mnist")


def test_an_unusable_cache_folder_is_named(site, cache):
    cache.write_text("a file")
    with pytest.raises(InputError, match=r"FEDVEIL_CACHE.*Not a directory"):
        fetch("mnist")


def test_offline_the_message_says_which_file_to_put_where(monkeypatch, cache):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(monkeypatch, deaf.getsockname()[1])
        with pytest.raises(InputError, match="Connection refused") as refusal:
            fetch("mnist")
        for name, content in FILES.items():
            assert f"/{name}\n    as {cache / 'mnist' / name}" in str(refusal.value)
            (cache / "mnist" / name).write_bytes(content)
        assert fetch("mnist") == cache / "mnist"


def test_the_checksums_are_those_of_the_official_mnist_test_files(real_data):
    for name, checksum in list(CHECKSUMS["mnist"].items())[2:]:
        assert hashlib.sha256(real_data(f"mnist/{name}").read_bytes()).hexdigest() == checksum
