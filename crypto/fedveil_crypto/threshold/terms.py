"""The settings on which a client's privacy rests. Every holder signs them, and a client compares its own."""

import hashlib
import json

from fedveil_core.config import Config, Needs, flatten
from fedveil_crypto.threshold.encoding import Encoding


def terms_of(config: Config, needs: Needs, encoding: Encoding) -> str:
    terms = {
        "encryption.keyholders": len(config.keyholder_names),
        "encryption.min_cohort": config.min_cohort,
        "the clients' names": hashlib.sha256(json.dumps(config.client_names).encode()).hexdigest()[:32],
        "the model's sizes": [encoding.size, encoding.predictor_size],
        **{f"the rule's {key}": value for key, value in needs.model_dump().items()},
        "dp.noise_at": config.dp.noise_at or "client",
    }
    if config.dp.at_keyholders:
        terms |= flatten({"dp": config.dp.model_dump()})
        terms |= {"rounds": config.rounds, "clients in a round": config.clients_per_round}
    return json.dumps(terms)


def mismatch(theirs: str, own: str, they: str, we: str) -> str | None:
    """The first setting in which two parties' terms differ, in words."""
    try:
        given = dict(json.loads(theirs))
    except (ValueError, TypeError, RecursionError):
        given = {}
    for key, value in json.loads(own).items():
        if given.get(key) != value:
            values = json.dumps(given.get(key))[:80], json.dumps(value)
            return f"config mismatch: {key} is {values[0]} for {they}, and {values[1]} for {we}"
    return None
