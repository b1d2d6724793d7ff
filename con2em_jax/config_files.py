"""Loads an ml-collections config file, shipped or a user's own, and applies overrides."""

import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from con2em_jax import user_code
from con2em_jax.config import SETTINGS, declaration, flatten, unflatten
from con2em_jax.errors import UserError, unknown_name


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config, as `--config` does.

    Args:
      name: a shipped config or the path of a file, then optionally a colon and a method, which may be a file too:
        `pacs:erm`, `my/site.py`, `pacs:my/method.py`.
      overrides: values by dotted key, such as `{"train.steps": 100}`. Text is read as on a command line.
    """
    file, method = split_name(str(name))
    values = flatten(_run(find_config(file), method))

    asked, method = method, values.get("method.name", SETTINGS["method.name"].default)
    if asked and asked != method:
        raise UserError(
            f"{file} gave the method {method}, not {asked}. End it with `return set_method(config, method)`."
        )
    for key, value in (overrides or {}).items():
        if key == "method.name" and value != method:
            raise UserError(f"The method decides which settings exist, so choose it as --config={file}:{value}.")
        setting = declaration(key, method)
        values[key] = setting.check(key, setting.parse(key, value)) if isinstance(value, str) else value
    return unflatten(values)


def split_name(name: str) -> tuple[str, str]:
    """The config and the method, if any, of a `--config`. A colon may also be part of a config's path."""
    file, colon, method = name.rpartition(":")
    return (file, method) if colon and not Path(name).expanduser().is_file() else (name, "")


def shipped_configs(kind: str = "config") -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel holds them inside the package, a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("sweeps/[!_]*.py" if kind == "sweep" else "[!_]*.py"))}


def find_config(file: str, kind: str = "config") -> Path:
    """The file of a "config" or a "sweep"."""
    path, shipped = Path(file).expanduser(), shipped_configs(kind)
    if file in shipped:
        return shipped[file]
    if path.is_file():
        return path
    if path.suffix or len(path.parts) > 1:
        raise UserError(f"There is no {kind} file {file}. Give a file, or a shipped {kind}: {', '.join(shipped)}.")
    raise unknown_name(kind, file, shipped)


def _run(path: Path, method: str) -> ConfigDict:
    with user_code.blaming(path):
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config and (get_config(method) if method else get_config())
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(method), which returns a ConfigDict.")
    return config
