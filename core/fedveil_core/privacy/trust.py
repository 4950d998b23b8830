"""Who must be honest in a run, in words. docs/security/trust-models.md has the whole table."""

from fedveil_core.config import Config, Needs


def who_must_be_honest(config: Config, needs: Needs) -> str:
    """For the updates to stay hidden, and then for ε to hold."""
    count = len(config.keyholder_names)
    holders = "the key holder is honest" if count == 1 else f"one of the {count} key holders is honest"
    if not config.encrypted:
        hidden = "The server sees every update."
    elif not config.verified:
        hidden = "Updates stay hidden if the server and the key holder are both honest, and do not collude."
    elif count > 1 and needs.statistic:
        hidden = (
            f"Updates stay hidden if {holders} and none colludes with the server, which sees each "
            "coordinate's values in a shuffled order. That does not hide an update that stands out."
        )
    else:
        hidden = f"Updates stay hidden if {holders}, apart from what its policy lets the server ask."
    if config.dp.mechanism == "none" or config.dp.reproducible:
        caveat = " Without differential privacy, many rounds' aggregates can still show much of an update."
        return hidden + caveat * config.encrypted
    if config.dp.at_keyholders:
        return f"{hidden} The key holders add the noise, so ε holds only if {holders}."
    return f"{hidden} Each client adds its own noise, so ε rests on no other party."
