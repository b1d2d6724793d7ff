"""Every setting that methods share, declared once. docs/settings.md explains each."""

import difflib
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from con2em_jax.base.errors import unknown_name
from con2em_jax.config.setting import FRACTION, Setting, above, at_least, between
from con2em_jax.config.user_photos import LATEST_READING, PHOTO_DEFAULTS

SETTINGS = {
    "seed": Setting(0, between(0, 2**31 - 1)),
    "trial": Setting(0, at_least(0)),
    "label": Setting(""),
    "draw": Setting(0, at_least(0)),
    "data.name": Setting("folder"),
    "data.title": Setting(""),
    "data.root": Setting(""),
    "data.cache_dir": Setting(""),
    "data.test_domains": Setting(""),
    "data.train_domains": Setting(""),
    "data.group_pattern": Setting(""),
    "data.layout": Setting(""),
    "data.columns": Setting(""),
    "data.corrections": Setting(""),
    "data.given_split": Setting(False),
    "data.holdout": Setting(0.2, between(0.01, 0.9)),
    "data.pixel_range": Setting(""),
    "data.reading": Setting(2, between(1, LATEST_READING)),
    "data.shrink_benchmark": Setting(False),
    "data.image_size": Setting(224, at_least(8)),
    "data.inputs": Setting("imagenet", choices=("imagenet", "red_green")),
    "data.workers": Setting(0, at_least(0)),
    "data.memory_gb": Setting(6.0, at_least(0)),
    "data.crop_area": Setting(0.7, between(0.01, 1)),
    "data.flip": Setting(True),
    "data.colour_jitter": Setting(0.3, between(0, 0.5)),
    "data.greyscale": Setting(0.1, between(0, 1)),
    "data.randaugment": Setting(0, at_least(0)),
    "data.randaugment_magnitude": Setting(9, between(0, 30)),
    "data.augmentation": Setting(""),
    "model.backbone": Setting("resnet50"),
    "model.weights": Setting("timm/resnet50.tv_in1k"),
    "model.description": Setting(""),
    "model.head": Setting("random", choices=("random", "names", "probe")),
    "model.prompt": Setting("an image of a {}."),
    "model.teacher": Setting("google/siglip-base-patch16-224"),
    "model.dtype": Setting("float32", choices=("float32", "bfloat16", "int8")),
    "model.dropout": Setting(0.0, FRACTION),
    "model.frozen": Setting(False),
    "model.frozen_stages": Setting(0, at_least(0)),
    "model.lora_rank": Setting(0, at_least(0)),
    "model.batch_norm": Setting("frozen", choices=("frozen", "live")),
    "train.steps": Setting(5000, at_least(1)),
    "train.batch_size": Setting(32, at_least(1)),
    "train.class_balanced": Setting(False),
    "train.learning_rate": Setting(5e-5, above(0)),
    "train.weight_decay": Setting(0.0, at_least(0)),
    "train.optimizer": Setting("adam", choices=("adam", "adamw", "sgd")),
    "train.momentum": Setting(0.9, FRACTION),
    "train.clip_norm": Setting(0.0, at_least(0)),
    "train.schedule": Setting("constant", choices=("constant", "cosine", "step")),
    "train.warmup": Setting(0, at_least(0)),
    "train.decay_every": Setting(4000, at_least(1)),
    "train.decay_factor": Setting(0.1, between(0.001, 1)),
    "train.head_factor": Setting(1.0, above(0)),
    "train.layer_decay": Setting(1.0, between(0.01, 1)),
    "train.stored_views": Setting(0, at_least(0)),
    "train.head_first": Setting(0, at_least(0)),
    "train.label_smoothing": Setting(0.0, FRACTION),
    "train.average": Setting("none", choices=("none", "sma", "ema", "swad")),
    "train.average_decay": Setting(0.999, FRACTION),
    "train.average_start": Setting(100, at_least(1)),
    "train.average_every": Setting(100, at_least(1)),
    "train.average_tolerance": Setting(0.3, at_least(0)),
    "train.on_all": Setting(False),
    "train.blend": Setting(0.0, between(0, 1)),
    "train.eval_every": Setting(300, at_least(1)),
    "train.select_by": Setting(
        "accuracy",
        choices=(
            *("accuracy", "balanced_accuracy", "macro_f1", "present_macro_f1"),
            *("worst_domain_accuracy", "worst_cell_accuracy", "worst_group_accuracy"),
        ),
    ),
    "train.log_every": Setting(10, at_least(1)),
    "train.microbatch": Setting(0, at_least(0)),
    "train.deterministic": Setting(False),
    "train.profile_steps": Setting(0, at_least(0)),
    "method.name": Setting("con2em"),
}

# These name something of ours, or a user's Python file.
CODE_SETTINGS = ("method.name", "model.backbone", "data.augmentation")
# These describe a machine rather than a run. Data and weights are compared by content instead of by path.
HOST_SETTINGS = {"data.root", "data.corrections", "data.cache_dir", "data.workers", "data.memory_gb", "model.weights"}
# These don't change what a run learns.
FREE_SETTINGS = HOST_SETTINGS | {
    "draw",
    "data.title",
    "train.microbatch",
    "train.deterministic",
    "train.log_every",
    "train.profile_steps",
}


def is_length_fixed(settings: Mapping[str, Any]) -> bool:
    """Tells whether `train.steps` shapes every update of such a run, so that it can't change later."""
    return settings["train.schedule"] == "cosine" or settings["train.average"] == "swad"


def selects_last(settings: Mapping[str, Any]) -> bool:
    """Tells whether a run's model is its last step's: SWAD has used the validation already, or there is none."""
    return settings.get("train.average") == "swad" or bool(settings.get("train.on_all"))


def default_config() -> ConfigDict:
    """Returns the settings for photos. Amend them, then call `set_method`.

    Those whose default depends on the data are None here. They are filled in when the config is loaded or trained.
    """
    return unflatten(defaults(SETTINGS) | dict.fromkeys(PHOTO_DEFAULTS))


def defaults(declared: Mapping[str, Setting]) -> dict[str, Any]:
    """Returns the default of each declared setting."""
    return {key: setting.default for key, setting in declared.items()}


def find_setting(key: str, declared: Mapping[str, Setting]) -> Setting:
    """Returns a key's declaration, or raises an error that suggests the nearest key."""
    if key in declared:
        return declared[key]
    # Match on the last part too, so that `batch_size` finds `train.batch_size`.
    by_last_part = {name.rpartition(".")[2]: name for name in declared}
    close = difflib.get_close_matches(key.rpartition(".")[2], by_last_part, n=1, cutoff=0.8)
    raise unknown_name("setting", key, declared, nearest=by_last_part[close[0]] if close else None)


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def unflatten(values: Mapping[str, Any]) -> ConfigDict:
    """Makes a config of settings by dotted key. Types are left to `validate`, whose messages name the cure."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return ConfigDict(nested, type_safe=False)
