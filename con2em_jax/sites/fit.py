"""What `con2em fit` does: picks the recipe, and hands over to it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.encoders.catalog import AUTO, description_for
from con2em_jax.runtime import console
from con2em_jax.sites.solved import fit_solved
from con2em_jax.sites.trained import fit, started
from con2em_jax.storage import layout
from con2em_jax.training.configure import load_config

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
QUICK, FINETUNE = "folder_frozen:erm", "folder_finetune:erm"
# The settings that mean something without a trainer.
_SOLVED_SETTINGS = {
    *("seed", "trial", "label", "train.microbatch"),
    *("model.backbone", "model.weights", "model.dtype", "model.prompt"),
    *("data.name", "data.root", "data.cache_dir", "data.test_domains", "data.group_pattern", "data.layout"),
    *("data.columns", "data.given_split", "data.pixel_range", "data.image_size", "data.workers", "data.memory_gb"),
    "data.reading",
}


def fit_images(
    images: PathLike,
    workdir: PathLike,
    settings: Mapping[str, Any] | None = None,
    *,
    encoders: Sequence[str] = (),
    config: str = "",
) -> dict[str, Any]:
    """Makes a model from labelled photos of several sites, as `con2em fit` does, and returns its summary.

    Args:
      images: a folder of `site/class/image`, another layout, or a label file.
      workdir: for the model and its report.
      settings: values by dotted key, such as `{"model.prompt": "a photo of a {} leaf."}`.
      encoders: pretrained weights to choose among, instead of `model.weights`.
      config: a trainer's, such as "folder_frozen:erm" for the quick recipe. That one is also taken where `settings` has
        a trainer's setting, or `workdir` a trained model.
    """
    folder, settings = files.local(workdir), dict(settings or {})
    given = {"data.name": "folder", "data.test_domains": "", **settings, "data.root": images}
    if not config and (reason := _reason_to_train(settings, folder)):
        console.note(f"Taking the quick recipe, since {reason}.")
        config = QUICK
    if config and encoders:
        raise UserError("--encoders is for the default recipe. Leave it out, or leave out what asks for a trainer.")
    if config:
        return fit(load_config(config, given), folder)

    if encoders and settings.keys() & {"model.backbone", "model.weights"}:
        raise UserError("--encoders names the weights. Leave out model.backbone and model.weights.")
    names = dict.fromkeys([encoders] if isinstance(encoders, str) and encoders else encoders or [DEFAULT_ENCODER])
    return fit_solved([solved_config({"model.weights": name, **given}) for name in names], folder)


def _reason_to_train(settings: Mapping[str, Any], folder: Path) -> str:
    load_config(QUICK, settings)  # raises for a misspelt one
    if others := sorted(settings.keys() - _SOLVED_SETTINGS):
        return f"{others[0]} is a trainer's setting"
    if any((folder / name).exists() for name in (layout.CONFIG, layout.FOLDS, layout.CHECKPOINTS)):
        return f"{folder} holds a trained model"
    if settings.get("model.backbone") == "dinov2_small" and "model.weights" not in settings:
        return "its encoder was named"
    return ""


def solved_config(settings: Mapping[str, Any]) -> ConfigDict:
    config = started(load_config("folder:erm", {"model.backbone": AUTO, "model.frozen": True, **settings}))
    config.model.description = description_for(config.model, None)
    return config
