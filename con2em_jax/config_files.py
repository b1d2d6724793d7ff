"""Loads an ml-collections config file, shipped or a user's own, and applies overrides."""

import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from con2em_jax.config import SETTINGS, declaration, flatten, unflatten
from con2em_jax.errors import UserError, unknown_name


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config, as `--config` does.

    Args:
      name: a shipped config or the path of a file, then optionally a colon and a method: `pacs:erm`, `my/site.py`.
      overrides: values by dotted key, such as `{"train.steps": 100}`. Text is read as on a command line.
    """
    file, colon, method = str(name).rpartition(":")
    if not colon or method.endswith(".py"):
        file, method = str(name), ""
    values = flatten(_run(_find(file), method))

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


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel holds them inside the package, a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def _find(file: str) -> Path:
    path, shipped = Path(file).expanduser(), shipped_configs()
    if file in shipped:
        return shipped[file]
    if path.is_file():
        return path
    if path.suffix or len(path.parts) > 1:
        raise UserError(f"There is no config file {file}. Give a file, or a shipped config: {', '.join(shipped)}.")
    raise unknown_name("config", file, shipped)


def _run(path: Path, method: str) -> ConfigDict:
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config and (get_config(method) if method else get_config())
    except UserError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"The config failed at {where}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(method), which returns a ConfigDict.")
    return config
