"""The aggregation rules, by name. To add one, list it here and in `RULES` of the config schema."""

from pydantic import ValidationError

from fedveil_core.config import Config, Needs
from fedveil_core.config.needs import MOST_INNER_PRODUCTS
from fedveil_core.config.plugins import load_plugin
from fedveil_core.errors import InputError
from fedveil_server.rules import classic
from fedveil_server.rules.base import Decision, Rule
from fedveil_server.rules.published import PublishedShields
from fedveil_server.rules.rfa import Rfa
from fedveil_server.rules.shields import Shields

__all__ = ["Decision", "Rule", "declared_needs", "make_rule", "needs_of", "require_enough_clients"]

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
    """Build the rule that aggregation.rule names: a built-in one, or a user's class."""
    name = config.aggregation.rule
    kind = _RULES.get(name) or load_plugin(name, "aggregation.rule")
    if not (isinstance(kind, type) and issubclass(kind, Rule)):
        raise InputError(f'aggregation.rule = "{name}" must be a subclass of fedveil.Rule.')
    try:
        return kind(config)
    except TypeError as error:
        raise InputError(f'aggregation.rule = "{name}" cannot be built: {error}') from error


def declared_needs(rule: Rule) -> Needs:
    """What the rule's attributes declare, before the config changes any of it."""
    try:
        return Needs(
            planes=bool(rule.uses_planes),
            disclosure=rule.planes_disclosure,
            generator=bool(rule.uses_generator),
            distances=bool(rule.uses_distances),
            statistic=bool(rule.uses_statistic),
            inner_products=rule.uses_inner_products,
            attackers=bool(rule.knows_attackers),
        )
    except ValidationError:
        raise InputError(
            f'aggregation.rule = "{rule.settings.rule}": planes_disclosure must be "rows" or "sums", and '
            f"uses_inner_products a whole number from 0 to {MOST_INNER_PRODUCTS}."
        ) from None


def needs_of(config: Config) -> Needs:
    """What a run of this config needs. This imports a user's rule."""
    return config.needs(declared_needs(make_rule(config)))


def require_enough_clients(rule: Rule, clients: int, counted_as: str, min_cohort: float) -> None:
    """Refuse a rule that could never aggregate `clients` updates; `counted_as` explains that number."""
    settings, keys = rule.settings, rule.size_keys
    if clients < rule.min_clients:
        values = " and ".join(f"{key} = {getattr(settings, key)}" for key in keys)
        raise InputError(
            f"{settings.rule} with {values} needs at least {rule.min_clients} clients, and {counted_as}.\n"
            f"Lower {' or '.join(f'aggregation.{key}' for key in keys)}, or add clients."
        )
    if (most := rule.most_contributors(clients)) < min_cohort:
        raise InputError(
            f"{settings.rule} would open an aggregate of {most} update{'s' * (most != 1)} here, and "
            f"encryption.min_cohort = {min_cohort:g} forbids showing the server so few.\n"
            f"Set encryption.min_cohort = {most} to accept that, or {rule.small_aggregate_advice}."
        )
