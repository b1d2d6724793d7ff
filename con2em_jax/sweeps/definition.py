"""A sweep's file: its keys, and their validation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.config.defaults import defaults, flatten
from con2em_jax.config.files import find_config, get_config
from con2em_jax.config.setting import Setting, at_least
from con2em_jax.methods import find_method
from con2em_jax.storage.workdir import KEEP

_SCALARS = {
    "label": Setting(""),
    "trials": Setting(3, at_least(1)),
    "seeds": Setting(1, at_least(1)),
    "draws": Setting(1, at_least(1)),
    "protocol": Setting("full", choices=("full", "budget")),
    "selection": Setting("training_domain", choices=("training_domain", "leave_one_domain_out")),
    "keep": Setting("all", choices=KEEP),
}
# The settings that a block's keys decide, each with its key.
_RESERVED = {
    "trial": "trials",
    "draw": "draws",
    "label": "label",
    "data.test_domains": "targets",
    "data.train_domains": "sources",
    "method.name": "methods",
}


def default_sweep(**keys: Any) -> ConfigDict:
    """Returns a block for a sweep's file to amend: ERM and Con2EM with their defaults, on each target, in three trials.

    `keys` replace those defaults, and `datasets` has none. `settings` and `grid` are dictionaries by dotted key.
    """
    lists: dict[str, Any] = dict.fromkeys(("datasets", "targets", "sources", "adapters"), ())
    lists |= {"methods": ("erm", "con2em"), "settings": {}, "grid": {}}
    sweep = ConfigDict(type_safe=False, convert_dict=False)
    for key, value in (lists | defaults(_SCALARS) | keys).items():
        sweep[key] = value
    return sweep


def load_sweep(name: str, flags: Mapping[str, Any], settings: Mapping[str, str]) -> list[ConfigDict]:
    """Reads the blocks of a sweep. `flags` replace each block's keys, and `settings` join its settings."""
    path = find_config(name, "sweep")
    given = get_config(path)
    blocks: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not blocks or not all(isinstance(block, ConfigDict) for block in blocks):
        raise UserError(f"{path} must define get_config(), which returns a ConfigDict or a list of them.")
    if any("train" in block for block in blocks):
        raise UserError(f"{path} is the config of one run. Name it among a sweep's datasets, as docs/sweeps.md shows.")
    blocks = [_block(dict(block.items()) | dict(flags), settings, path) for block in blocks]
    # An ablation of a method that --methods leaves out goes with it.
    suited = [block for block in blocks if not unknown_method_keys(block)] if "methods" in flags else []
    return suited or blocks


def method_keys(*methods: str) -> set[str]:
    """Returns the `method.*` keys that any of these methods has."""
    return {f"method.{key}" for method in methods for key in find_method(method).settings}


def unknown_method_keys(block: ConfigDict) -> list[str]:
    """Returns the `method.*` keys that a block sets, and that none of its methods has."""
    known = method_keys(*block.methods)
    return [key for key in block.settings | block.grid if key.startswith("method.") and key not in known]


def _block(given: dict[str, Any], settings: Mapping[str, str], path: Path) -> ConfigDict:
    values = dict(default_sweep().items())
    if unknown := given.keys() - values:
        raise unknown_name("key of a sweep", min(unknown), values)
    values |= given
    for key, setting in _SCALARS.items():
        values[key] = setting.check(key, values[key])
    for key in ("datasets", "methods", "adapters"):
        listed = ",".join(_names(key, values[key])).split(",")
        names = dict.fromkeys(name.strip() for name in listed if name.strip())
        if not names and key != "adapters":
            raise UserError(f"{path} names no {key}. Set them, as in sweep.datasets = ('digits',).")
        # A file is looked for beside the sweep's, so that the two can move together.
        values[key] = tuple(str(path.parent / name) if (path.parent / name).is_file() else name for name in names)
    for key in ("targets", "sources"):
        values[key] = _names(key, values[key])
    for key in ("settings", "grid"):
        if not isinstance(values[key], Mapping | ConfigDict):
            raise UserError(f"{key} must be a dictionary, such as {{'train.steps': ...}}, not {values[key]!r}.")
        values[key] = flatten(values[key])
    values["settings"] |= settings
    block = default_sweep(**values)
    _check(block)
    return block


def _check(block: ConfigDict) -> None:
    for key, choices in block.grid.items():
        if not isinstance(choices, list | tuple | range | np.ndarray) or not len(choices):
            raise UserError(f"The grid's {key} must be a list of values, not {choices!r}.")
    for key, instead in _RESERVED.items():
        if key in block.settings or key in block.grid:
            raise UserError(f"A sweep chooses {key} itself. Set its {instead} instead.")
    if twice := block.grid.keys() & block.settings:
        raise UserError(f"{min(twice)} is both fixed and in the grid. Remove one of the two.")
    if "seed" in block.grid:
        raise UserError("A grid is searched, and a seed must not be. Raise trials, or seeds for more in each.")
    if block.protocol == "budget" and block.seeds > 1:
        raise UserError("The budget protocol repeats one winner with one seed a trial. Use the full protocol.")
    if block.protocol == "budget" and block.selection == "leave_one_domain_out":
        raise UserError("The budget protocol picks its winners by training-domain validation. Use the full protocol.")


def _names(key: str, value: Any) -> tuple[str, ...]:
    """A target may be several domains at once."""
    listed = value if isinstance(value, list | tuple) else [value]
    names = [",".join(map(str, name)) if isinstance(name, list | tuple) else name for name in listed]
    if not all(isinstance(name, str | Path) for name in names):
        raise UserError(f"{key} must be a list of names, not {value!r}.")
    return tuple(map(str, names))
