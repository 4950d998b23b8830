"""Searches all that the server of an in-process run received, holds and wrote for the CKKS secret key."""

import gc
import re
import types

import numpy as np
import zstandard
from tenseal import sealapi

from fedveil._simulation.inprocess import InProcess
from fedveil_crypto.ckks import wire
from fedveil_crypto.ckks.scheme import Ckks
from fedveil_proto.transport.service import Link
from support.harness import edit_residues

_ZSTD_FRAME = re.escape(b"\x28\xb5\x2f\xfd")
_HOLD_A_SECRET_KEY = (sealapi.SecretKey, sealapi.Decryptor, sealapi.KeyGenerator)
_NOT_THE_SERVERS = (Link, InProcess, types.ModuleType, type)
"""A link stands for the network, and `InProcess` for the other machines. Code is everyone's."""


class KeySearch:
    def __init__(self, decryptor):
        self._fingerprint = _first_words_of_secret_key(decryptor)

    def at_server(self, trial, recorder):
        """Which of "messages", "memory" and "files" hold the key."""
        places = {
            "messages": [
                reply if caller.role == "server" else request
                for caller, _, request, reply in recorder.messages
            ],
            "memory": _reachable_from(trial.parties.server),
            "files": [path.read_bytes() for path in trial.folder.rglob("*") if path.is_file()],
        }
        return {place for place, items in places.items() if any(map(self._holds_key, items))}

    def _holds_key(self, item):
        if isinstance(item, np.ndarray | bytearray | memoryview):
            item = bytes(item)
        if not issubclass(type(item), bytes):
            return issubclass(type(item), _HOLD_A_SECRET_KEY)
        # SEAL compresses whatever it saves.
        frames = (_inflated(memoryview(item)[found.start() :]) for found in re.finditer(_ZSTD_FRAME, item))
        return self._fingerprint in item or any(self._fingerprint in frame for frame in frames)


def _first_words_of_secret_key(decryptor):
    """As SEAL stores them. A vault never gives out its key s, but the ciphertext (0, 1) decrypts to s."""
    ckks = Ckks(decryptor.context.parameters, decryptor.public_keys)

    def zero_and_one(residues):
        residues[0], residues[1] = 0, 1

    content = edit_residues(ckks, wire.to_bytes(ckks.encrypt(0.0)), zero_and_one)
    key = ckks.encode(decryptor.decrypt(content, 0), 0, ckks.parameters.scale)
    return np.array([key[index] for index in range(4)], dtype="<u8").tobytes()


def _inflated(frame):
    try:
        return zstandard.ZstdDecompressor().decompressobj().decompress(frame)
    except zstandard.ZstdError:
        return b""


def _reachable_from(root):
    seen, waiting = {}, [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or issubclass(type(item), _NOT_THE_SERVERS):
            continue
        seen[id(item)] = item
        if isinstance(item, types.FunctionType):
            # What it has captured, and not its module's globals.
            waiting += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            waiting += gc.get_referents(item)
    return seen.values()
