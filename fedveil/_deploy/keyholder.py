"""A deployed key holder. It makes its keys in memory, and writes nothing but its disclosure log."""

import logging

from fedveil._deploy.kit import Kit
from fedveil._parties.serving import announce, listen_address, serve_keyholder
from fedveil_core.storage.folders import DISCLOSURES
from fedveil_crypto.keyholder.assembly import build_keyholder

_log = logging.getLogger(__name__)


def run_keyholder(kit: Kit, listen: str | None = None) -> None:
    if not kit.config.encrypted:
        _log.info('encryption.scheme = "none": this federation needs no key holder')
        return
    address, log = listen_address(kit.config.network.keyholder, listen), kit.folder / DISCLOSURES
    keyholder = build_keyholder(kit.config, kit.needs, kit.credentials, log)
    serve_keyholder(keyholder, kit.credentials, address, announce("key holder", address))
    _log.info("the run is over and the secret key is gone; what was disclosed is in %s", log)
