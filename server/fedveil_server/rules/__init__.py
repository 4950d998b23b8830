"""The aggregation rules, by name."""

from fedveil_core.config import Config
from fedveil_core.config.plugins import load_plugin
from fedveil_core.errors import InputError
from fedveil_server.rules import classic
from fedveil_server.rules.base import Decision, Rule
from fedveil_server.rules.published import PublishedShields
from fedveil_server.rules.rfa import Rfa
from fedveil_server.rules.shields import Shields

__all__ = ["Decision", "Rule", "make_rule", "require_enough_clients"]

_RULES: dict[str, type[Rule]] = {
    "fbs": Shields,
    "fbs-paper": PublishedShields,
    "bulyan": classic.Bulyan,
    "bulyan-trimmed": classic.BulyanTrimmed,
    "fedavg": classic.FedAvg,
    "median": classic.Median,
    "trimmed-mean": classic.TrimmedMean,
    "krum": classic.Krum,
    "multi-krum": classic.MultiKrum,
    "rfa": Rfa,
    "oracle": classic.Oracle,
}


def make_rule(config: Config) -> Rule:
    name = config.aggregation.rule
    kind = _RULES.get(name) or load_plugin(name, "aggregation.rule")
    if not (isinstance(kind, type) and issubclass(kind, Rule)):
        raise InputError(f'aggregation.rule = "{name}" must be a subclass of fedveil.Rule.')
    try:
        return kind(config)
    except TypeError as error:
        raise InputError(f'aggregation.rule = "{name}" cannot be built: {error}') from error


def require_enough_clients(rule: Rule, config: Config, clients: int, counted_as: str) -> None:
    """Refuse a rule that could never aggregate `clients` updates; `counted_as` explains that number."""
    settings = config.aggregation
    if clients < rule.min_clients:
        keys = ["neighbours", "keep"] if settings.rule == "bulyan-trimmed" else ["tolerate"]
        values = " and ".join(f"{key} = {getattr(settings, key)}" for key in keys)
        raise InputError(
            f"{settings.rule} with {values} needs at least {rule.min_clients} clients, and {counted_as}.\n"
            f"Lower {' or '.join(f'aggregation.{key}' for key in keys)}, or add clients."
        )
    most, least = rule.most_contributors(clients), config.encryption.min_cohort
    if config.encrypted and most < least:
        instead = "use multi-krum" if settings.rule == "krum" else "let more updates into the aggregate"
        raise InputError(
            f"{settings.rule} would open an aggregate of {most} update{'s' * (most != 1)} here, and "
            f"encryption.min_cohort = {least:g} forbids showing the server so few.\n"
            f"Set encryption.min_cohort = {most} to accept that, or {instead}."
        )
