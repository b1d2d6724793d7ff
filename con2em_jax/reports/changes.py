"""How a run's settings depart from its method as published, in the words that name its row.

A number is no change, since a search may vary it. It becomes one where it turns a part of the method on or off.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from con2em_jax.config import user_code
from con2em_jax.config.defaults import SETTINGS
from con2em_jax.config.user_photos import USER_DATA

_DIGITS = ("colored_mnist", "rotated_mnist", "digits")

# Settings that change the method, with the words for having them on.
_METHOD_PARTS = {
    "model.frozen": "frozen encoder",
    "model.frozen_stages": "frozen stages",
    "train.stored_views": "stored views",
    "model.lora_rank": "LoRA",
    "train.head_first": "head first",
    "train.blend": "blended",
    "train.on_all": "on all images",
    "train.class_balanced": "balanced classes",
    "train.label_smoothing": "label smoothing",
    "data.randaugment": "RandAugment",
}
_METHOD_CHOICES = {
    "train.average": {"none": "not averaged", "sma": "averaged", "ema": "EMA", "swad": "SWAD"},
    "model.batch_norm": {"frozen": "frozen batch norm", "live": "live batch norm"},
    "model.head": {"random": "random head", "names": "head from names", "probe": "probed head"},
}
# Settings of the recipe, which any method is trained by.
_RECIPE_PARTS = {"train.warmup": "warm-up", "train.clip_norm": "clipped gradient"}
_RECIPE_CHOICES = {
    "train.optimizer": {"adamw": "AdamW", "sgd": "SGD"},
    "train.schedule": {"cosine": "cosine schedule", "step": "step schedule"},
    "model.dtype": {"bfloat16": "bfloat16", "int8": "int8"},
}

# Importing a method takes JAX, which a report does without. So these two tables repeat what the methods' files
# declare, and a test holds them to it. A method's switch is off unless it is listed here.
_CON2EM = {"method.mixup": True}
_PLUS = _CON2EM | {f"method.{name}": True for name in ("squared", "relative", "standardised", "vote")}
_PRESETS: dict[str, dict[str, Any]] = {
    "con2em": _CON2EM,
    "con2em_l": _CON2EM,
    "con2em_plus": _PLUS,
    "con2em_tied": _PLUS | {"method.tied": True},
    "erm_plus_plus": {"train.average": "sma"},
    "swad": {"train.average": "swad"},
    "zero_shot": {"model.head": "names", "model.frozen": True},
}
# The settings that are 0 by default, or that the method's own search may turn off.
_DISCRIMINATOR = ("method.gamma", "method.beta1", "method.disc_dropout", "method.disc_decay")
_SEARCHED_SWITCHES = {
    "dann": _DISCRIMINATOR,
    "cdann": _DISCRIMINATOR,
    "fishr": ("method.warmup",),
    "urm": ("method.relu",),
}


class Changes(NamedTuple):
    """Holds the words for what a run does differently."""

    method: tuple[str, ...] = ()  # what makes it another method, such as "SWAD"
    recipe: tuple[str, ...] = ()  # how else it is trained, such as "AdamW"

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Changes":
        """Finds them in a whole config by dotted key. A user's method has unknown defaults, so its switches wait."""
        method, recipe = list(_method_changes(settings)), list(_recipe_changes(settings))
        if settings["data.name"] in USER_DATA and "averaged" in method:  # there it is the default for every method
            method.remove("averaged")
            recipe.insert(0, "averaged")
        return cls(tuple(method), tuple(recipe))

    @property
    def words(self) -> tuple[str, ...]:
        """Returns all the words, those of the method first."""
        return self.method + self.recipe


def method_keys(settings: Mapping[str, Any]) -> list[str]:
    """Returns the keys that a run's method declares."""
    return sorted(key for key in settings if key.startswith("method.") and key != "method.name")


def switch_word(key: str, value: Any) -> str:
    """Says how one of a method's settings stands. It is empty for a number other than 0."""
    name = key.removeprefix("method.")
    if isinstance(value, bool):
        return name if value else f"no {name}"
    if isinstance(value, int | float):
        return "" if value else f"{name}=0"
    return f"{name}={value}"


def _method_changes(settings: Mapping[str, Any]) -> Iterator[str]:
    method = settings["method.name"]
    presets = _PRESETS.get(method, {})
    for key, words in _METHOD_CHOICES.items():
        if settings[key] != presets.get(key, SETTINGS[key].default):
            yield words[settings[key]]
    for key, word in _METHOD_PARTS.items():
        if bool(settings[key]) != presets.get(key, False):
            yield word if settings[key] else f"no {word}"
    if settings["data.augmentation"]:
        yield Path(settings["data.augmentation"]).name
    if settings["model.teacher"] != SETTINGS["model.teacher"].default:
        yield f"teacher {Path(settings['model.teacher']).name}"
    if user_code.is_file(method):
        return
    for key in method_keys(settings):
        value = settings[key]
        is_changed = value != presets.get(key, False) if isinstance(value, bool) else value == 0
        if is_changed and key not in _SEARCHED_SWITCHES.get(method, ()):
            yield switch_word(key, value)


def _recipe_changes(settings: Mapping[str, Any]) -> Iterator[str]:
    yield from (words[settings[key]] for key, words in _RECIPE_CHOICES.items() if settings[key] in words)
    yield from (word for key, word in _RECIPE_PARTS.items() if settings[key])
    if settings["train.layer_decay"] < 1:
        yield "layer decay"
    augmentations = {
        "crops": settings["data.crop_area"] < 1,
        "flips": settings["data.flip"],
        "colour jitter": settings["data.colour_jitter"] > 0,
        "greyscale": settings["data.greyscale"] > 0,
    }
    protocol_augments = settings["data.name"] not in _DIGITS
    yield from (word if is_on else f"no {word}" for word, is_on in augmentations.items() if is_on != protocol_augments)
