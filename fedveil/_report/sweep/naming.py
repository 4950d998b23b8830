"""Names each setup by the settings in which it differs from the others."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from fedveil._report.sweep.folder import METRICS, Setup, as_typed
from fedveil_bench.sweep.paths import SITES, site_paths

# A value of one of these keys is shown without its key. The value "none" is shown as the words given here.
_SELF_EVIDENT = {
    "aggregation.rule": "none",
    "attack.kind": "no attack",
    "data.name": "none",
    "data.partition": "none",
    "dp.mechanism": "no DP",
    "encryption.scheme": "plaintext",
    "model.name": "none",
}
_TUNING = ("training.", "dp.sample_rate", "dp.clip")
_ORDER = ("data", "clients", "aggregation", "model", "encryption", "dp", "attack")


def differing(
    setups: Sequence[Setup], among: Callable[[str], bool] = lambda _: True, *, with_tuning: bool = False
) -> list[str]:
    """The keys, of those that `among` accepts, on which the setups do not all agree, in reading order.

    Unless `with_tuning`, a key such as the learning rate is left out if it only follows the others.
    """

    def count(*keys: str) -> int:
        return len({tuple(map(setup.group.settings.get, keys)) for setup in setups})

    def comes_with_the_data_set(key: str) -> bool:
        is_detail = key.startswith("data.") and key not in _SELF_EVIDENT
        return is_detail and count("data.name", key) == count("data.name")

    def place(key: str) -> tuple[int, bool]:
        table = key.partition(".")[0]
        return _ORDER.index(table) if table in _ORDER else len(_ORDER), key not in _SELF_EVIDENT

    varied = [key for key in setups[0].group.settings if among(key) and count(key) > 1]
    keys = [key for key in varied if not comes_with_the_data_set(key)]
    # What is measured changes no result, so it is named only if nothing else tells two setups apart.
    telling = [key for key in keys if not key.startswith("evaluation.")]
    brief = [key for key in telling if with_tuning or not key.startswith(_TUNING)]
    return sorted(next(each for each in (brief, telling, keys) if count(*each) == count(*keys)), key=place)


def shown(key: str, cell: str) -> str:
    """A setting as a reader sees it."""
    sites = site_paths(as_typed(cell)) if key == SITES else {}
    return " + ".join(f"{site}: {path}" for site, path in sites.items()) or as_typed(cell)


def describe(settings: Mapping[str, str], keys: Sequence[str]) -> str:
    parts = []
    for key in filter(settings.get, keys):
        value = shown(key, settings[key])
        if key in _SELF_EVIDENT:
            parts.append(_SELF_EVIDENT[key] if value == "none" else value)
        elif key == "model.generator":
            parts.append("with generator" if value == "True" else "no generator")
        elif key == "encryption.keyholders":
            parts.append(f"{value} key holder{'s' * (value != '1')}")
        elif key == "dp.reproducible":
            parts += ["seeded noise"] * (value == "True")
        elif key == "dp.noise_at":
            parts.append(f"noise at the {'key holders' if value == 'keyholder' else 'clients'}")
        elif key == "dp.epsilon":
            parts.append(f"ε={value.removesuffix('.0')}")
        else:
            parts.append(f"{key}={value}")
    return ", ".join(parts)


def name(setup: Setup, keys: Sequence[str]) -> str:
    described = describe(setup.group.settings, keys) or "base config"
    if setup.measured_on != "test":
        described += " (on validation rows)"
    return f"{described} (NOT PRIVATE)" if setup.group.private is False else described


def names(setups: Sequence[Setup]) -> list[str]:
    keys = differing(setups)
    return [name(setup, keys) for setup in setups]


def measured_on(setups: Sequence[Setup]) -> str:
    return " or ".join(sorted({setup.measured_on for setup in setups}))


def metric(setups: Sequence[Setup], measure: str) -> str:
    """Such as "test macro F1"."""
    return f"{measured_on(setups)} {METRICS[measure]}"


def split(setups: Sequence[Setup], keys: Sequence[str]) -> dict[str, list[Setup]]:
    """The setups that agree on `keys`, under a description of those settings."""
    parts = defaultdict(list)
    for setup in setups:
        parts[describe(setup.group.settings, keys)].append(setup)
    return dict(parts)


def heading(text: str) -> str:
    return text[:1].upper() + text[1:]
