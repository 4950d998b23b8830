"""Simulated poisoning attacks. An attacker is a `Trainer`, and its update travels like any other."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedveil_client.attacks.adaptive import AdaptiveAttack
from fedveil_client.training.local import LocalTrainer, Trainer, inverse_cross_entropy
from fedveil_core.arrays import Floats
from fedveil_core.config import Config
from fedveil_core.config.plugins import is_reference, load_plugin
from fedveil_core.data.rows import INPUT_LIMIT, Rows
from fedveil_core.errors import InputError
from fedveil_core.models import Network
from fedveil_core.seeds import seeded
from fedveil_core.storage.files import write_atomically

NEEDS_HONEST_UPDATES = frozenset({"alie", "ipm", "adaptive"})
"""These attacks read the honest clients' updates, so they run only when all clients share a process."""

BACKDOOR_CLASS = 0

Update = Callable[[Floats, int], Floats]


@dataclass(frozen=True)
class AttackContext:
    """What one attacker has to work with."""

    name: str
    network: Network
    rows: Rows
    make_trainer: Callable[[Rows], Trainer]
    """Builds the honest trainer, with DP if it is configured. Call it at most once for the same rows."""
    honest_updates: Callable[[], list[Floats]]
    """The honest clients' updates in this round; in-process only."""
    validation: Rows
    """The server's validation rows. Of the built-in attacks only `adaptive` looks at them."""
    memory: Path
    """A folder for what must outlast a restart, so that a replayed round gives the same update."""


def make_attacker(config: Config, context: AttackContext) -> Trainer:
    """Return a trainer that attacks in the rounds that `[attack]` names and is honest in the others."""
    return _Attacker(config, context)


def plant_trigger(x: Floats) -> Floats:
    """Return rows with an image's 3×3 corner, or up to three of a table's last features, saturated."""
    marked = x.copy()
    if x.ndim > 2:
        marked[..., -3:, -3:] = INPUT_LIMIT
    else:
        marked[:, -min(3, max(1, x.shape[1] // 2)) :] = INPUT_LIMIT
    return marked


class _Attacker:
    def __init__(self, config: Config, context: AttackContext) -> None:
        self.config, self.context = config, context
        self._honest: Trainer | None = None
        kind = config.attack.kind
        self.history = _History(context.memory / context.name) if kind == "inverted-gradient" else None
        if is_reference(kind):
            self._poison = self._plugin(kind)
        else:
            build, default = _ATTACKS[kind]
            strength = config.attack.strength
            self._poison = build(self, default if strength is None else strength)

    def update(self, model: Floats, round_number: int) -> Floats:
        if self.history is not None:
            self.history.record(model, round_number)
        since = round_number - self.config.attack.start
        attacking = since >= 0 and since % self.config.attack.every == 0
        return self._poison(model, round_number) if attacking else self.honest(model, round_number)

    def honest(self, model: Floats, round_number: int) -> Floats:
        return self._trainer(self.context.rows).update(model, round_number)

    def peers(self, model: Floats, round_number: int) -> Floats:
        """The honest updates, one a row; the attacker's own stands in when no honest client was sampled."""
        return np.stack(self.context.honest_updates() or [self.honest(model, round_number)])

    def _trainer(self, rows: Rows) -> Trainer:
        if rows is not self.context.rows:
            return self.context.make_trainer(rows)
        if self._honest is None:
            self._honest = self.context.make_trainer(rows)
        return self._honest

    def _plugin(self, reference: str) -> Update:
        factory = load_plugin(reference, "attack.kind")
        try:
            # The plugin and the honest rounds share one trainer, and with it one privacy ledger.
            trainer = factory(self.config, replace(self.context, make_trainer=self._trainer))
        except Exception as error:
            raise InputError(
                f'attack.kind = "{reference}": factory(config, context) failed: {error}'
            ) from error
        if not callable(getattr(trainer, "update", None)):
            raise InputError(
                f'attack.kind = "{reference}" must return an object with update(model, round_number).'
            )
        return trainer.update


class _History:
    """The last few global models that an attacker saw, on disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def record(self, model: Floats, round_number: int) -> None:
        content = io.BytesIO()
        np.save(content, model)
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._folder / f"{round_number}.npy", content.getvalue())
        for old in self._earlier(round_number)[:-2]:
            old.unlink()

    def before(self, round_number: int) -> Floats | None:
        earlier = self._earlier(round_number)
        return np.load(earlier[-1], allow_pickle=False) if earlier else None

    def _earlier(self, round_number: int) -> list[Path]:
        rounds = sorted(int(path.stem) for path in self._folder.glob("*.npy") if path.stem.isdigit())
        return [self._folder / f"{number}.npy" for number in rounds if number < round_number]


def _times(strength: float, update: Update) -> Update:
    return lambda model, round_number: strength * update(model, round_number)


def _mislabelled(context: AttackContext) -> Rows:
    return Rows(context.rows.x, (context.rows.y + 1) % context.network.task.classes)


def _label_flip(attacker: _Attacker, strength: float) -> Update:
    """Train with every label moved to the next class."""
    return _times(strength, attacker.context.make_trainer(_mislabelled(attacker.context)).update)


def _inverted_loss(attacker: _Attacker, strength: float) -> Update:
    """Minimise 1 / cross-entropy."""
    config, context = attacker.config, attacker.context
    trainer = LocalTrainer(
        context.network,
        context.rows,
        config.training,
        seed=config.seed,
        name=context.name,
        predictor_loss=inverse_cross_entropy,
    )
    return _times(strength, trainer.update)


def _noise(attacker: _Attacker, strength: float) -> Update:
    """Add Gaussian noise to the global model, scaled to each tensor's standard deviation."""
    sizes = attacker.context.network.tensor_sizes

    def update(model: Floats, round_number: int) -> Floats:
        spread = [tensor.std() for tensor in np.split(model, np.cumsum(sizes)[:-1])]
        random = seeded(attacker.config.seed, "noise attack", attacker.context.name, round_number)
        return strength * np.repeat(spread, sizes) * random.standard_normal(len(model))

    return update


def _inverted_gradient(attacker: _Attacker, strength: float) -> Update:
    """Step back along the last global step; before there is one, along the attacker's honest update."""

    def update(model: Floats, round_number: int) -> Floats:
        assert attacker.history is not None
        earlier = attacker.history.before(round_number)
        return -strength * (attacker.honest(model, round_number) if earlier is None else model - earlier)

    return update


def _scale(attacker: _Attacker, strength: float) -> Update:
    """Send the honest update, reversed and magnified."""
    return _times(-strength, attacker.honest)


def _alie(attacker: _Attacker, strength: float) -> Update:
    """A little is enough (Baruch et al., 2019): hide within the spread of each coordinate."""

    def update(model: Floats, round_number: int) -> Floats:
        peers = attacker.peers(model, round_number)
        return peers.mean(axis=0) - strength * peers.std(axis=0)

    return update


def _ipm(attacker: _Attacker, strength: float) -> Update:
    """Inner-product manipulation (Xie et al., 2020): oppose the honest mean."""
    return lambda model, round_number: -strength * attacker.peers(model, round_number).mean(axis=0)


def _backdoor(attacker: _Attacker, strength: float) -> Update:
    """Train with the trigger, and the label `BACKDOOR_CLASS`, on every second row."""
    x, y = attacker.context.rows.x.copy(), attacker.context.rows.y.copy()
    x[::2], y[::2] = plant_trigger(x[::2]), BACKDOOR_CLASS
    return _times(strength, attacker.context.make_trainer(Rows(x, y)).update)


def _generator(attacker: _Attacker, strength: float) -> Update:
    """Train the predictor honestly, and the generator to miss its target class."""
    config, context = attacker.config, attacker.context
    saboteur = LocalTrainer(
        context.network,
        context.rows,
        config.training,
        seed=config.seed,
        name=context.name,
        validity_loss=inverse_cross_entropy,
    )
    split = context.network.predictor_size

    def update(model: Floats, round_number: int) -> Floats:
        poisoned = strength * saboteur.update(model, round_number)[split:]
        return np.concatenate([attacker.honest(model, round_number)[:split], poisoned])

    return update


def _adaptive(attacker: _Attacker, strength: float) -> Update:
    """Do as much harm as `fbs` lets pass, with an update of `strength` times the median norm."""
    context = attacker.context
    attack = AdaptiveAttack(
        attacker.config,
        context.network,
        name=context.name,
        rows=context.rows,
        mislabelled=_mislabelled(context),
        validation=context.validation,
    )
    return lambda model, round_number: attack.update(
        model, round_number, peers=attacker.peers(model, round_number), length=strength
    )


_ATTACKS: dict[str, tuple[Callable[[_Attacker, float], Update], float]] = {
    "none": (lambda attacker, _: attacker.honest, 1.0),
    "label-flip": (_label_flip, 1.0),
    "inverted-loss": (_inverted_loss, 1.0),
    "noise": (_noise, 1.2),
    "inverted-gradient": (_inverted_gradient, 10.0),
    "scale": (_scale, 100.0),
    "alie": (_alie, 1.5),
    "ipm": (_ipm, 2.0),
    "backdoor": (_backdoor, 1.0),
    "generator": (_generator, 3.0),
    "adaptive": (_adaptive, 2.0),
}
"""Each attack and its default strength."""
