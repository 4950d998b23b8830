"""Refuses a combination that cannot work, before anything starts, and names one that can."""

from fedveil._parties.assembly import Federation, check_private_training
from fedveil_client.attacks.kinds import NEEDS_HONEST_UPDATES
from fedveil_core.config import Config
from fedveil_core.config.plugins import is_reference, load_plugin
from fedveil_core.errors import InputError
from fedveil_core.models.devices import training_device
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
    needs = config.needs(declared_needs(rule))
    rule.check_needs(needs)
    if needs.planes:
        _check_planes(config)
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
    network = federation.network()
    check_private_training(federation, network)
    size = network.size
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


def _check_planes(config: Config) -> None:
    if not config.first_order and not config.can_evaluate_exactly:
        raise InputError(
            f'planes.evaluation = "exact" runs the encrypted models, and CKKS cannot run '
            f'"{config.model.name}".\nUse planes.evaluation = "first-order", or model.name = "quadratic", '
            'or encryption.scheme = "none".'
        )
    if config.first_order and config.planes.disclosure == "rows":
        raise InputError(
            'planes.disclosure = "rows" needs each model\'s outputs on every row, and first-order evaluation '
            f'gives only sums.\nUse planes.disclosure = "sums", or {_way_to_exact(config)}.'
        )


def _way_to_exact(config: Config) -> str:
    exact = 'planes.evaluation = "exact"'
    return exact if config.can_evaluate_exactly else f'{exact} with encryption.scheme = "none"'
