"""Refuses a combination that cannot work, before anything starts, and names one that can."""

from fedveil_client.attacks.kinds import NEEDS_HONEST_UPDATES, require_generator
from fedveil_core.config import Config
from fedveil_core.config.plugins import is_reference, load_plugin
from fedveil_core.data.rows import Task
from fedveil_core.errors import InputError
from fedveil_core.models import build_network
from fedveil_core.models.building import training_device
from fedveil_core.privacy import plan_privacy
from fedveil_crypto.ckks.packing import plan_layout
from fedveil_crypto.ckks.parameters import plan_keys
from fedveil_proto.transport.chunks import UPLOAD_BYTES
from fedveil_server.backends.ckks.backend import upload_limit
from fedveil_server.rules import make_rule, require_enough_clients


def check_config(config: Config) -> None:
    """The checks that need no data."""
    rule, asked = make_rule(config), config.clients_per_round
    counted_as = f"clients = {config.clients}"
    if asked < config.clients:
        counted_as += f" with participation = {config.participation} gives {asked} a round"
    require_enough_clients(rule, config, asked, counted_as)
    if config.network.quorum > asked:
        raise InputError(f"network.quorum = {config.network.quorum} can never be met: {counted_as}.")
    _check_planes(config, wanted_by_rule=rule.uses_planes)
    if config.attackers and config.attack.kind in NEEDS_HONEST_UPDATES and config.transport != "inprocess":
        raise InputError(
            f'attack.kind = "{config.attack.kind}" reads the honest updates, which separate processes do '
            'not share.\nSet transport = "inprocess".'
        )
    if config.attackers and config.attack.kind == "generator":
        require_generator(config)
    if is_reference(config.attack.kind):
        load_plugin(config.attack.kind, "attack.kind")
    plan_privacy(config)
    training_device(config.device)


def check_model(config: Config, task: Task) -> None:
    """The checks that need the shape of the data."""
    size = build_network(config, task).size
    sent = 4 * size
    if config.encrypted:
        sent = upload_limit(config, plan_layout(config, plan_keys(config), task, size))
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
    if name != "fbs-paper":
        return
    if config.disclosure == "sums":
        raise InputError(
            'fbs-paper needs softmax and sorting on each row, which planes.disclosure = "sums" rules out.\n'
            'Use planes.disclosure = "rows", or aggregation.rule = "fbs".'
        )
    if config.aggregation.planes != "error" and not config.has_generator:
        raise InputError(
            "fbs-paper scores counterfactuals, and model.generator = false leaves none.\n"
            'Set aggregation.planes = "error", or model.generator = true.'
        )
