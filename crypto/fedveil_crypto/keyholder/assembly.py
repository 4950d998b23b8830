"""Builds a key holder from its own config. This is apart from the other parties, as it loads no torch."""

from pathlib import Path

from fedveil_core.config import Config, Needs
from fedveil_crypto.ckks.parameters import plan_keys
from fedveil_crypto.keyholder.decryptor import Decryptor
from fedveil_crypto.keyholder.policy import Policy
from fedveil_crypto.keyholder.service import KeyHolder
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
    )
    return KeyHolder(policy, Decryptor, credentials, log)
