"""Every setting, declared once, and the validation of a config. docs/settings.md explains each."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from con2em_jax import files, user_code
from con2em_jax.data.catalog import DATASETS
from con2em_jax.data.colour import INPUTS
from con2em_jax.errors import UserError, unknown_name
from con2em_jax.methods import find_method
from con2em_jax.models.dinov2 import PATCH
from con2em_jax.models.encoders import BACKBONES
from con2em_jax.settings import FRACTION, Setting, above, at_least, between

SETTINGS = {
    "seed": Setting(0, between(0, 2**31 - 1)),
    "trial": Setting(0, at_least(0)),
    "label": Setting(""),
    "draw": Setting(0, at_least(0)),
    "data.name": Setting("folder", choices=tuple(DATASETS)),
    "data.root": Setting(""),
    "data.cache_dir": Setting(""),
    "data.test_domains": Setting(""),
    "data.group_pattern": Setting(""),
    "data.image_size": Setting(224, at_least(8)),
    "data.inputs": Setting("imagenet", choices=tuple(INPUTS)),
    "data.workers": Setting(0, at_least(0)),
    "data.crop_area": Setting(0.7, between(0.01, 1)),
    "data.flip": Setting(True),
    "data.colour_jitter": Setting(0.3, between(0, 0.5)),
    "data.greyscale": Setting(0.1, between(0, 1)),
    "model.backbone": Setting("resnet50"),
    "model.weights": Setting("timm/resnet50.tv_in1k"),
    "model.dtype": Setting("float32", choices=("float32", "bfloat16")),
    "model.dropout": Setting(0.0, FRACTION),
    "model.frozen": Setting(False),
    "train.steps": Setting(5000, at_least(1)),
    "train.batch_size": Setting(32, at_least(1)),
    "train.class_balanced": Setting(False),
    "train.learning_rate": Setting(5e-5, above(0)),
    "train.weight_decay": Setting(0.0, at_least(0)),
    "train.average": Setting("none", choices=("none", "sma")),
    "train.average_start": Setting(100, at_least(1)),
    "train.eval_every": Setting(300, at_least(1)),
    "train.select_by": Setting("accuracy", choices=("accuracy", "balanced_accuracy", "macro_f1")),
    "train.log_every": Setting(10, at_least(1)),
    "train.microbatch": Setting(0, at_least(0)),
    "train.profile_steps": Setting(0, at_least(0)),
    "method.name": Setting("con2em"),
}

# These name something of ours, or a user's Python file.
CODE_SETTINGS = ("method.name", "model.backbone")


def default_config() -> ConfigDict:
    """The protocol's settings for photos. Amend them, then call `set_method`."""
    return unflatten({key: setting.default for key, setting in SETTINGS.items()})


def set_method(config: ConfigDict, name: str | os.PathLike[str]) -> ConfigDict:
    """Gives `config` a method's settings, and whatever else the method sets for this data set. Returns `config`.

    `name` is one of ours, or the path of a file that defines `METHOD`.
    """
    config.method = ConfigDict({"name": os.fspath(name)}, type_safe=False)
    config.update_from_flattened_dict(find_method(config.method.name).defaults_on(config.data.name))
    return config


def declaration(key: str, method: str) -> Setting:
    """The declaration of the dotted `key` in a config with this method."""
    declared = _declarations(method)
    if key in declared:
        return declared[key]
    # Match on the last part too, so that `batch_size` finds `train.batch_size`.
    by_last_part = {name.rpartition(".")[2]: name for name in declared}
    close = difflib.get_close_matches(key.rpartition(".")[2], by_last_part, n=1, cutoff=0.8)
    raise unknown_name("setting", key, declared, nearest=by_last_part[close[0]] if close else None)


def validate(config: ConfigDict, *, stored: bool = False) -> ConfigDict:
    """A complete, checked copy of `config`, with absolute paths. Raises a `UserError` at the first fault.

    A `stored` config comes from a work directory, which must not make us run the files that it names.
    """
    given = {key: _as_text(value) for key, value in flatten(config).items()}
    method = given.get("method.name", SETTINGS["method.name"].default)
    values = {}
    if stored and user_code.is_file(method):
        values = {key: given.pop(key) for key in list(given) if key.startswith("method.")}
        method = "erm"  # which declares nothing more
    values = {key: setting.default for key, setting in _declarations(method).items()} | values
    values |= {key: declaration(key, method).check(key, value) for key, value in given.items()}

    if not user_code.is_file(values["model.backbone"]) and values["model.backbone"] not in BACKBONES:
        raise unknown_name("model.backbone", values["model.backbone"], BACKBONES)
    if values["data.name"] in ("folder", "site") and not values["data.root"]:
        raise UserError("data.root is not set. Add --config.data.root=FOLDER_OR_MANIFEST.")
    if values["data.name"] == "digits" and values["data.root"]:
        raise UserError("The digits are built in and take no data.root. For your own images use --config=folder.")
    if not values["model.weights"]:
        raise UserError("model.weights is empty. Give a Hugging Face name, a local path, or 'none'.")
    if values["model.backbone"] == "mnist" and values["model.weights"] != "none":
        raise UserError("The mnist backbone has no pretrained weights. Set model.weights to 'none'.")
    if values["model.backbone"] in ("dinov2_small", "dinov2_base") and values["data.image_size"] < PATCH:
        raise UserError(f"DINOv2 cuts images into patches of {PATCH} pixels. Raise data.image_size.")
    if (
        values["data.inputs"] != "imagenet"
        and values["model.weights"] != "none"
        and values["model.backbone"] in BACKBONES
    ):
        raise UserError("Pretrained weights need data.inputs=imagenet. Set that, or set model.weights to 'none'.")
    try:
        re.compile(values["data.group_pattern"])
    except re.error as error:
        raise UserError(f"data.group_pattern is no regular expression: {error}. An example is '(.+)_\\d+'.") from None
    for key in ("data.root", "data.cache_dir"):
        if values[key]:
            path = Path(values[key]).expanduser()
            # A manifest's paths start at its folder, also if it is a link to a file elsewhere.
            values[key] = str(path.parent.resolve() / path.name if path.is_file() else path.resolve())
    for key in CODE_SETTINGS:
        if user_code.is_file(values[key]):
            values[key] = str(files.absolute(values[key]))
    return unflatten(values)


def flatten(config: ConfigDict) -> dict[str, Any]:
    """The settings by dotted key."""
    return traverse_util.flatten_dict(config.to_dict(), sep=".")


def unflatten(values: Mapping[str, Any]) -> ConfigDict:
    """The config of settings by dotted key. Types are left to `validate`, whose messages name the cure."""
    return ConfigDict(traverse_util.unflatten_dict(dict(values), sep="."), type_safe=False)


def _declarations(method: str) -> dict[str, Setting]:
    return SETTINGS | {f"method.{key}": setting for key, setting in find_method(method).settings.items()}


def _as_text(value: Any) -> Any:
    """Lets a config file give a path object or a sequence of names where a flag gives text."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple | list) and all(isinstance(name, str) for name in value):
        return ",".join(value)
    return value
