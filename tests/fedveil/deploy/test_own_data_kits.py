"""Deployments on arrays, images and factories, with clients that have names."""

import json

import numpy as np
import pytest

import fedveil
from fedveil._deploy.client import _own_rows
from fedveil._deploy.kit import using_kit
from fedveil._parties.private_files import load_rows
from fedveil._run.run_folder import stored_schema
from support.own_data import FACTORY, TOKEN_MODEL, pictures, points, save, tokens
from support.parties import in_background, make_kits, results, start

NAMES = ["Zürich Nord", "St. Mary's, ward+2", "東京"]
NO_PARTITION = {"partition": "cluster"}
"""The default, in place of the partition that `make_kits` asks for."""


def rows_of(kit, path=None):
    with using_kit(kit, "client", {"data.path": path} if path else {}) as opened:
        return _own_rows(opened, stored_schema(kit))


def test_a_kit_has_its_own_sites_path_and_no_sites_rows(tmp_path):
    sites = {name: tmp_path / f"secret{number}.npz" for number, name in enumerate(NAMES)}
    data = {"name": "arrays", "path": save(tmp_path / "secret-server.npz", **points(30)), "sites": sites}
    kits = make_kits(tmp_path / "kits", {"data": data | NO_PARTITION})
    paths = sites | {"server": data["path"]}
    for kit in kits.iterdir():
        content = b"".join(file.read_bytes() for file in kit.glob("*.*"))
        assert {party for party, path in paths.items() if path.name.encode() in content} == {kit.name} & set(
            paths
        )
    assert not list(kits.glob("*/rows.safetensors"))
    assert len(load_rows(kits / "server/validation.safetensors")) == 30
    with pytest.raises(fedveil.InputError, match="--data"):
        rows_of(kits / NAMES[0])
    with pytest.raises(fedveil.InputError, match="validation rows of its own"):
        make_kits(tmp_path / "more", {"data": data | NO_PARTITION | {"path": None}})


@pytest.mark.parametrize("form", ["arrays", "images"])
def test_a_site_encodes_a_file_exactly_as_the_server_does(tmp_path, form):
    path = save(tmp_path / "a.npz", **points(30)) if form == "arrays" else pictures(tmp_path / "all", 4)
    kits = make_kits(tmp_path / "kits", {"data": {"name": form, "path": path}})
    assert not list(kits.glob("*/rows.safetensors"))
    own, servers = rows_of(kits / "client-1", path), load_rows(kits / "server/validation.safetensors")
    np.testing.assert_allclose(own.x, servers.x, atol=1e-5)
    np.testing.assert_array_equal(own.y, servers.y)


def test_clients_with_names_train_on_token_ids_from_a_factory(tmp_path):
    sites = {name: save(tmp_path / f"{n}.npz", **tokens(20 + n, n)) for n, name in enumerate(NAMES)}
    data = {"name": FACTORY, "path": save(tmp_path / "server.npz", **tokens(30, 9)), "sites": sites}
    kits = make_kits(
        tmp_path / "kits", {"data": data | NO_PARTITION, "model.name": TOKEN_MODEL, "network.quorum": 3}
    )
    one_class = save(tmp_path / "moved.npz", x=tokens(14)["x"][1::2], y=np.ones(7, int))
    assert rows_of(kits / NAMES[0], one_class).y.tolist() == [1] * 7
    files = [one_class, None, None]
    clients = [
        in_background(fedveil.join, kits / name, data=file) for name, file in zip(NAMES, files, strict=True)
    ]
    results([*clients, *start(kits, "server")])
    last = json.loads((kits / "server/run/rounds.jsonl").read_text().splitlines()[-1])
    weights = {name: entry["weight"] for name, entry in last["clients"].items()}
    assert weights == pytest.approx(dict(zip(NAMES, [7 / 50, 21 / 50, 22 / 50], strict=True)))
