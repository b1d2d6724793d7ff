"""From the arguments of `fit` to its learner's configs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.base.text import printable
from con2em_jax.config import user_code
from con2em_jax.encoders.catalog import AUTO, description_for, encoder_of, has_int8
from con2em_jax.runtime import console
from con2em_jax.sites.trained import stored_config
from con2em_jax.storage import layout
from con2em_jax.training.configure import earlier_defaults, load_config
from con2em_jax.training.run import start_jax

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
QUICK_ENCODER = "facebook/dinov2-small"
FINETUNE, TRAINED_HEAD = "last_stage:erm", "folder_frozen:erm"
# The settings that mean something without a trainer.
_SOLVED_SETTINGS = {
    *("seed", "trial", "label", "train.microbatch"),
    *("model.backbone", "model.weights", "model.dtype", "model.prompt"),
    *("data.name", "data.root", "data.cache_dir", "data.test_domains", "data.group_pattern", "data.layout"),
    *("data.columns", "data.given_split", "data.pixel_range", "data.image_size", "data.workers", "data.memory_gb"),
    *("data.reading", "data.corrections"),
}
# With `--finetune`, these are the tuning's alone.
_OF_THE_TUNED_ENCODER = {"model.backbone", "model.weights", "model.dtype", "data.image_size"}


class Recipe(NamedTuple):
    """A config to train by, or one for each encoder that a head may be solved on. JAX has been started for them."""

    configs: list[ConfigDict]
    trains: bool
    tuning: ConfigDict | None = None  # what the solved head must then contend with


def choose(images: PathLike, folder: Path, settings: Mapping[str, Any], encoders: Sequence[str], config: str) -> Recipe:
    """Returns the recipe that the arguments of `fit_images` ask for."""
    given = _on_images(settings, images)
    encoders = list(dict.fromkeys([encoders] if encoders and isinstance(encoders, str) else encoders))
    if encoders and (config or settings.keys() & {"model.backbone", "model.weights"}):
        raise UserError("--encoders names the weights. Leave out --config, model.backbone and model.weights.")
    if config:
        return training(load_config(config, given), folder)

    load_config(TRAINED_HEAD, settings)  # raises for a misspelt setting
    trainer_settings, stored = sorted(settings.keys() - _SOLVED_SETTINGS), stored_config(folder)
    if not (trainer_settings or stored):
        return Recipe([solving({"model.weights": name, **given}) for name in encoders or [DEFAULT_ENCODER]], False)

    reason = f"{trainer_settings[0]} is a trainer's setting" if trainer_settings else f"{folder} holds training"
    if len(encoders) > 1:
        raise UserError(f"Only a solved head can choose among --encoders, and {reason}. Name one encoder.")
    encoder = {"model.backbone": AUTO, "model.weights": DEFAULT_ENCODER}
    if stored and not user_code.is_file(stored.model.backbone):  # a folder must not make us run a file
        encoder = {"model.backbone": stored.model.backbone, "model.weights": stored.model.weights}
    if encoders:
        encoder["model.weights"] = encoders[0]
    recipe = training(load_config(TRAINED_HEAD, encoder | given), folder)
    weights = printable(recipe.configs[0].model.weights)
    console.note(f"The head is trained and not solved, since {reason}. The encoder's weights are {weights}.")
    return recipe


def contest(images: PathLike, folder: Path, settings: Mapping[str, Any], encoders: Sequence[str]) -> Recipe:
    """Returns the recipe of `--finetune`: a head is solved on the `encoders`, and another encoder is tuned."""
    if stored_config(folder):
        raise UserError(f"{folder} holds training by a config. Go on with that --config, or choose a new --workdir.")
    (tuning,) = training(load_config(FINETUNE, _on_images(settings, images)), folder / layout.TUNING).configs
    shared = {key: settings[key] for key in settings.keys() & _SOLVED_SETTINGS - _OF_THE_TUNED_ENCODER}
    return choose(images, folder, shared, encoders, config="")._replace(tuning=tuning)


def solving(settings: Mapping[str, Any]) -> ConfigDict:
    """Returns the config of a solved head with these settings. On a CPU, a transformer encodes in int8 by default."""
    config = _started(load_config("folder:erm", {"model.backbone": AUTO, "model.frozen": True, **settings}))
    config.model.description = description_for(config.model, None)
    if "model.dtype" not in settings and jax.default_backend() == "cpu" and has_int8(encoder_of(config)):
        config.model.dtype = "int8"
    return config


def training(config: ConfigDict, folder: Path) -> Recipe:
    """Returns the recipe that trains by `config`. If training has begun in `folder`, it means what it meant then."""
    config, stored = _started(config), stored_config(folder)
    config.update_from_flattened_dict(earlier_defaults(config, stored))
    config.model.description = description_for(config.model, stored)
    if stored and (stored.data.name, config.data.name) == ("site", "folder"):  # as earlier releases named a lone site
        config.data.name = "site"
    return Recipe([config], True)


def _on_images(settings: Mapping[str, Any], images: PathLike) -> dict[str, Any]:
    return {"data.name": "folder", "data.test_domains": "", **settings, "data.root": images}


def _started(config: ConfigDict) -> ConfigDict:
    """Starts JAX, and returns a checked copy of the config."""
    config = start_jax(config)
    if config.data.test_domains:
        raise UserError("fit holds out each site in turn. Leave data.test_domains empty.")
    if jax.process_count() > 1:
        raise UserError("fit runs on one host. Start a single process.")
    return config
