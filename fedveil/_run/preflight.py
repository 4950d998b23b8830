"""Refuses a combination that cannot work, before anything starts, and names one that can."""

from fedveil._parties.assembly import Federation
from fedveil_client.attacks.kinds import NEEDS_HONEST_UPDATES
from fedveil_core.config import Config
from fedveil_core.config.plugins import is_reference, load_plugin
from fedveil_core.errors import InputError
from fedveil_core.models.building import training_device
from fedveil_core.privacy import plan_privacy
from fedveil_proto.transport.chunks import UPLOAD_BYTES
from fedveil_server.backends.ckks.backend import upload_limit
from fedveil_server.rules import declared_needs, make_rule, require_enough_clients


def check_config(config: Config) -> None:
    """The checks that need no data."""
    rule, asked = make_rule(config), config.clients_per_round
    counted_as = f"clients = {config.clients}"
    if asked < config.clients:
        counted_as += f" with participation = {config.participation} gives {asked} a round"
    require_enough_clients(rule, asked, counted_as, config.min_cohort)
    if config.network.quorum > asked:
        raise InputError(f"network.quorum = {config.network.quorum} can never be met: {counted_as}.")
    _check_planes(config, wanted_by_rule=rule.uses_planes)
    needs = config.needs(declared_needs(rule))
    rule.check_needs(needs)
    if config.attackers and config.attack.kind in NEEDS_HONEST_UPDATES and config.transport != "inprocess":
        raise InputError(
            f'attack.kind = "{config.attack.kind}" reads the honest updates, which separate processes do '
            'not share.\nSet transport = "inprocess".'
        )
    if config.attackers and config.attack.kind == "generator" and not needs.generator:
        raise InputError('attack.kind = "generator" needs a generator to poison: set model.generator = true.')
    if is_reference(config.attack.kind):
        load_plugin(config.attack.kind, "attack.kind")
    plan_privacy(config)
    training_device(config.device)


def check_model(federation: Federation) -> None:
    """The checks that need the shape of the data."""
    size = federation.network().size
    sent = (
        upload_limit(federation.key_plan, federation.layout(size))
        if federation.config.encrypted
        else 4 * size
    )
    if sent > UPLOAD_BYTES:
        raise InputError(
            f"an update of {size:,} parameters would take {sent / 2**20:,.0f} MiB, over the limit of "
            f"{UPLOAD_BYTES >> 20:,} MiB for one upload.\nTrain fewer parameters."
        )


def _check_planes(config: Config, *, wanted_by_rule: bool) -> None:
    name = config.aggregation.rule
    if config.encrypted and config.model.name != "quadratic" and (wanted_by_rule or config.planes.record):
        asker = f'aggregation.rule = "{name}"' if wanted_by_rule else "planes.record"
        without = 'a rule without planes such as "bulyan"' if wanted_by_rule else "planes.record = false"
        raise InputError(
            f'{asker} evaluates the encrypted models, and CKKS cannot evaluate "{config.model.name}".\n'
            f'Use model.name = "quadratic", or {without}, or encryption.scheme = "none".'
        )
