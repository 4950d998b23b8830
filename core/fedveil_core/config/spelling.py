"""Suggests the word or the config key that was meant, and nothing where that would be a guess."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher

_SYNONYMS = {
    "rounds": "num_rounds n_rounds num_server_rounds global_rounds communication_rounds",
    "clients": "num_clients n_clients num_supernodes num_partitions",
    "participation": "fraction_fit fraction_train client_fraction",
    "seed": "random_seed random_state",
    "data.name": "dataset",
    "data.label": "target label_column",
    "data.path": "file data_dir",
    "model.hidden": "hidden_size hidden_dim hidden_units",
    "training.learning_rate": "lr",
    "training.optimizer": "optimiser optim",
    "training.epochs": "local_epochs num_epochs n_epochs",
    "training.steps": "local_steps num_steps",
    "training.schedule": "lr_schedule lr_scheduler",
    "training.batch_size": "batch",
    "dp.epsilon": "eps target_epsilon",
    "dp.delta": "target_delta",
    "dp.sigma": "noise_multiplier",
    "dp.clip": "max_grad_norm clipping_norm",
    "aggregation.rule": "strategy aggregator",
    "aggregation.tolerate": "tolerance num_byzantine",
    "attack.kind": "attack.name attack.type",
    "attack.clients": "attackers num_attackers",
    "network.deadline": "timeout round_timeout",
}
"""What Flower, Opacus, scikit-learn and common habit call a key."""
_MEANT = {word: key for key, words in _SYNONYMS.items() for word in words.split()}
_SAME_IN_ANY_TABLE = ("epochs", "optimizer", "epsilon", "sigma", "tolerate", "rule", "partition", "hidden")
"""Other single words change their sense with the table: training.patience is not network.patience."""
_LONG_WORD = 12


def nearest(word: str, known: Collection[str]) -> str:
    """Return a sentence that suggests the known words of which `word` is a misspelling, or nothing."""
    return _asking(_respelt(word, known))


def suggest_key(key: str, known: Collection[str]) -> str:
    """Return a sentence with the dotted key that was meant, or else with the keys that there are."""
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f" It is a table, with the keys {', '.join(inside)}."
    tables: dict[str, list[str]] = {}
    for dotted in known:
        table, _, name = dotted.rpartition(".")
        tables.setdefault(table, []).append(name)
    typed, _, name = _normalised(key).rpartition(".")
    table = next(iter(_respelt(typed, tables)), "")
    own = [f"{table}.{each}".lstrip(".") for each in _respelt(name, tables[table])]
    synonym = _MEANT.get(f"{table}.{name}") or _MEANT.get(name)
    elsewhere = [
        dotted
        for dotted in known
        for last in [dotted.rpartition(".")[2]]
        if not table or last == dotted or "_" in last or last in _SAME_IN_ANY_TABLE
        if name in (last, dotted.replace(".", "_")) or ("_" in last and _respelt(name, [last]))
    ]
    if not table:
        own, elsewhere = elsewhere, own
    if meant := own or ([synonym] if synonym else elsewhere):
        return _asking(meant)
    if table:
        return f"\nThe keys under [{table}] are {', '.join(tables[table])}."
    plain, headings = ", ".join(tables.pop("")), ", ".join(map("[{}]".format, tables))
    return f"\nThe keys are {plain}, and those under {headings}."


def _asking(words: list[str]) -> str:
    return " Did you mean " + " or ".join(f'"{word}"' for word in words) + "?" if words else ""


def _normalised(word: str) -> str:
    return re.sub(r"[-\s]", "_", word.strip().lower())


def _respelt(word: str, known: Collection[str]) -> list[str]:
    """The closest known words, if they are one typing slip away, or two in a long word."""
    slips = {each: _slips(_normalised(word), _normalised(each)) for each in known}
    near = {each: count for each, count in slips.items() if count <= 1 + (len(each) >= _LONG_WORD)}
    return [each for each, count in near.items() if count == min(near.values())]


def _slips(typed: str, word: str) -> int:
    if abs(len(typed) - len(word)) > 2:
        return abs(len(typed) - len(word))
    if sorted(typed) == sorted(word):
        return int(typed != word)
    edits = SequenceMatcher(None, typed, word).get_opcodes()
    count = sum(max(end - start, stop - at) for kind, start, end, at, stop in edits if kind != "equal")
    # One other letter makes another word of a short one, as in "rsa" and "rfa".
    return count + (len(word) <= 3)
