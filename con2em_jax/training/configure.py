"""A run's whole config: composed from its file, its method and the flags, and checked by the packages that use it."""

import contextvars
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.config import user_code, user_photos
from con2em_jax.config.defaults import CODE_SETTINGS, SETTINGS, defaults, find_setting, flatten, unflatten
from con2em_jax.config.files import run_config, split_name
from con2em_jax.config.setting import Setting
from con2em_jax.data.settings import check_data_settings
from con2em_jax.data.sources.catalog import all_but
from con2em_jax.data.sources.locate import find_domain_names
from con2em_jax.encoders.catalog import check_encoder_settings
from con2em_jax.methods import find_method
from con2em_jax.runtime import console

# A config file may build on another by `load_config`. Only the outermost call knows the data, and settles the defaults.
_is_in_config_file = contextvars.ContextVar("is_in_config_file", default=False)


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config, as `--config` does.

    Args:
      name: a shipped config or the path of a file, then optionally a colon and a method, which may be a file too:
        `pacs:erm`, `my/site.py`, `pacs:my/method.py`.
      overrides: values by dotted key, such as `{"train.steps": 100}`. Text is read as on a command line.
    """
    file, asked = split_name(str(name))
    values = flatten(contextvars.copy_context().run(_run_config_file, file, asked))

    method = values.get("method.name", SETTINGS["method.name"].default)
    if asked and asked != method:
        raise UserError(
            f"{file} gave the method {method}, not {asked}. End it with `return set_method(config, method)`."
        )
    if overrides and overrides.get("data.train_domains") and overrides.get("data.test_domains"):
        raise UserError("data.train_domains makes every other domain a target. Leave data.test_domains out.")
    if overrides and overrides.get("data.test_domains"):
        values["data.train_domains"] = ""  # a flag wins over the file
    for key, value in (overrides or {}).items():
        if key == "method.name" and value != method:
            raise UserError(f"The method decides which settings exist, so choose it as --config={file}:{value}.")
        setting = declaration(key, method)
        values[key] = setting.check(key, setting.parse(key, value)) if isinstance(value, str) else value
    return unflatten(
        values if _is_in_config_file.get() else user_photos.settle(values, defaults(_declarations(method)))
    )


def set_method(config: ConfigDict, name: str | os.PathLike[str]) -> ConfigDict:
    """Gives `config` a method's settings, and whatever else the method sets for this data set. Returns `config`.

    `name` is one of ours, or the path of a file that defines `METHOD`.
    """
    config.method = ConfigDict({"name": os.fspath(name)}, type_safe=False)
    config.update_from_flattened_dict(find_method(config.method.name).defaults_on(config.data.name))
    if config.method.name in user_photos.TIED_WHEN_FROZEN:
        config.method.tied = None  # since a flag may yet freeze the encoder
    return config


def declaration(key: str, method: str) -> Setting:
    """Returns the declaration of the dotted `key` in a config with this method."""
    return find_setting(key, _declarations(method))


def validate(config: ConfigDict) -> ConfigDict:
    """Returns a complete, checked copy of `config`, with absolute paths. Raises a `UserError` at the first fault."""
    given = {key: _as_text(value) for key, value in flatten(config).items()}
    declared = _declarations(given.get("method.name", SETTINGS["method.name"].default))
    given = user_photos.settle(given, defaults(declared))
    values = defaults(declared) | {key: find_setting(key, declared).check(key, value) for key, value in given.items()}

    for key in ("data.root", "data.cache_dir"):
        if values[key]:
            path = files.local(values[key])
            # A manifest's paths start at its folder, also if it is a link to a file elsewhere.
            values[key] = str(path.parent.resolve() / path.name if path.is_file() else path.resolve())
    for key in CODE_SETTINGS:
        if user_code.is_file(values[key]):
            values[key] = str(files.absolute(values[key]))

    config = unflatten(values)
    check_data_settings(config.data)
    if sources := config.data.train_domains:  # a run has one spelling, and is stored by its targets
        config.data.update(train_domains="", test_domains=all_but(sources, find_domain_names(config.data, ())))
    check_encoder_settings(config.model, config.data.image_size, config.data.inputs)
    return config


def earlier_defaults(config: ConfigDict, stored: ConfigDict | None) -> dict[str, Any]:
    """Returns the settings to change in `config`, so that it means what it meant when it began the `stored` run."""
    if stored is None or stored.data.reading == config.data.reading:
        return {}
    asked, begun = flatten(config), flatten(stored)
    protocol = defaults(_declarations(config.method.name))
    kept = {
        key: begun[key]
        for key, default in user_photos.photo_defaults(asked).items()
        if asked[key] == default and begun.get(key) == protocol[key] and key != "data.reading"
    }
    if kept:
        listed = ", ".join(f"{key}={value}" for key, value in kept.items())
        console.note(f"This run keeps the defaults that it began with: {listed}. For today's, choose a new --workdir.")
    return kept | {"data.reading": stored.data.reading}


def _run_config_file(file: str, method: str) -> ConfigDict:
    _is_in_config_file.set(True)
    return run_config(file, method)


def _declarations(method: str) -> dict[str, Setting]:
    return SETTINGS | {f"method.{key}": setting for key, setting in find_method(method).settings.items()}


def _as_text(value: Any) -> Any:
    """Lets a config file give a path object or a sequence of names where a flag gives text."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple | list) and all(isinstance(name, str) for name in value):
        return ",".join(value)
    return value
