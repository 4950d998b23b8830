"""Builds a key holder from its own config. This is apart from the other parties, as it loads no torch."""

from functools import partial
from pathlib import Path

from fedveil_core.config import Config, Needs
from fedveil_core.privacy.keyholder_noise import KeyHolderNoise
from fedveil_core.storage.files import writing
from fedveil_core.storage.folders import DISCLOSURES, RELEASES
from fedveil_crypto.ckks.parameters import plan_keys
from fedveil_crypto.keyholder.base import BaseKeyHolder
from fedveil_crypto.keyholder.decryptor import Decryptor
from fedveil_crypto.keyholder.policy import Policy
from fedveil_crypto.keyholder.service import KeyHolder
from fedveil_crypto.keyholder.verifying.ledger import ReleaseLedger
from fedveil_crypto.keyholder.verifying.policy import VerifyingPolicy
from fedveil_crypto.keyholder.verifying.service import VerifyingKeyHolder
from fedveil_crypto.threshold.terms import terms_of
from fedveil_proto.transport.channels import Credentials


def build_keyholder(config: Config, needs: Needs, credentials: Credentials, log: Path | None) -> KeyHolder:
    """`log` is the file for the disclosure log; with None, none is kept."""
    policy = Policy(
        needs=needs,
        plan=plan_keys(needs, config.model),
        clients=config.client_names,
        rounds=config.rounds,
        min_cohort=config.encryption.min_cohort,
        rotate_every=config.encryption.rotate_every,
        class_statistics=config.data.synthetic_validation,
    )
    return KeyHolder(policy, Decryptor, credentials, log)


def build_verifying_keyholder(
    config: Config, needs: Needs, name: str, credentials: Credentials, folder: Path | None
) -> VerifyingKeyHolder:
    """`folder` is for the ledger and the disclosure log; with None, neither is kept."""
    if folder is not None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
    noise = KeyHolderNoise.of(config, needs)
    ledger = ReleaseLedger(folder and folder / RELEASES, None if noise is None else noise.plan)
    return VerifyingKeyHolder(
        VerifyingPolicy(needs, config.client_names, config.rounds, config.min_cohort, noise, ledger),
        name,
        config.keyholder_names,
        partial(terms_of, config, needs),
        config.encryption.rotate_every,
        credentials,
        folder and folder / DISCLOSURES,
    )


def keyholder_in(
    config: Config, needs: Needs, name: str, credentials: Credentials, folder: Path
) -> BaseKeyHolder:
    """The kind of key holder that the config asks for, with its files in `folder`."""
    if config.verified:
        return build_verifying_keyholder(config, needs, name, credentials, folder)
    return build_keyholder(config, needs, credentials, folder / DISCLOSURES)
