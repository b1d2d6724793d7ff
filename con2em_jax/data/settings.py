"""Checks and interprets the `data.*` settings, as far as that needs no data."""

import contextlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.config.defaults import SETTINGS
from con2em_jax.config.user_photos import LATEST_READING, USER_DATA
from con2em_jax.data.images.augmentations import RandAugment, UserAugmentation
from con2em_jax.data.images.crops import Augmentation, Cropper
from con2em_jax.data.images.reading import Convention, Reading, stored_side
from con2em_jax.data.sources.catalog import BENCHMARKS, DATASETS, OOD_TEST, official_metric


def check_data_settings(data: ConfigDict) -> None:
    """Raises for a `data.*` setting that is wrong whatever the files hold."""
    if data.name not in DATASETS:
        raise unknown_name("data.name", data.name, DATASETS)
    if data.name in USER_DATA and not data.root:
        raise UserError("data.root is not set. Add --config.data.root=FOLDER_OR_MANIFEST.")
    if data.shrink_benchmark and data.name not in BENCHMARKS:
        raise UserError("data.shrink_benchmark is for the benchmarks. Other large photos are always shrunk.")
    if data.name == "digits" and data.root:
        raise UserError("The digits are built in and take no data.root. For your own images use --config=folder.")
    if official_metric(data.name):
        fixed = {key: SETTINGS[f"data.{key}"].default for key in ("train_domains", "holdout", "group_pattern")}
        for key, value in ({"test_domains": OOD_TEST} | fixed).items():
            if data[key] != value:
                raise UserError(f"{DATASETS[data.name]} has an official split. Leave data.{key} at {value!r}.")
    try:
        re.compile(data.group_pattern)
    except re.error as error:
        raise UserError(f"data.group_pattern is no regular expression: {error}. An example is '(.+)_\\d+'.") from None
    reading_of(data)
    if data.augmentation:
        UserAugmentation(data.augmentation).rehearse(data.image_size)


def cache_folder(cache_dir: str = "") -> Path:
    """Returns where prepared data and features are kept, for this `data.cache_dir`."""
    return Path(cache_dir) if cache_dir else files.cache_home() / "data"


def uses_photo_rules(data: ConfigDict) -> bool:
    """Tells whether these are a user's photos under today's rules, rather than data that follows the protocol.

    A run that began under an earlier `data.reading` treats photos as a benchmark's: a given test split is pooled, a
    file of several frames stands for its first, bursts are not grouped, and deep pictures share no scale.
    """
    return data.name in USER_DATA and data.reading == LATEST_READING


def cropper_of(data: ConfigDict) -> Cropper:
    """Returns what these settings do to a training picture on the host."""
    augmentations: list[Augmentation] = []
    if data.randaugment:
        augmentations.append(RandAugment(data.randaugment, data.randaugment_magnitude))
    if data.augmentation:
        augmentations.append(UserAugmentation(data.augmentation))
    return Cropper(data.image_size, data.crop_area, data.flip, augmentations, follows_shape=uses_photo_rules(data))


def reading_of(data: ConfigDict, described: Mapping[str, Any] | None = None) -> Reading:
    """Returns how these settings turn files into pictures, with the scales of the data that a run `described`."""
    is_benchmark = data.name in BENCHMARKS
    if data.pixel_range and (is_benchmark or data.reading == 1):
        raise UserError("A benchmark, like a run from release 0.1, has a fixed scale. Leave data.pixel_range empty.")
    side = 0 if is_benchmark and not data.shrink_benchmark else stored_side(data.image_size)
    if data.reading == 1:
        if data.shrink_benchmark:
            raise UserError("A run from release 0.1 keeps its pixels. Use data.shrink_benchmark in a new --workdir.")
        return Reading(Convention.RELEASE_0_1, side, takes_first_frame=True)
    if is_benchmark:
        return Reading(Convention.DOMAINBED, side, takes_first_frame=True)
    pixel_range = _parse_range(data.pixel_range) if data.pixel_range else None
    is_latest = uses_photo_rules(data)
    reading = Reading(Convention.VIEWER, side, pixel_range, takes_first_frame=not is_latest, minds_channels=is_latest)
    return reading.with_scales((described or {}).get("scales", ()))


def _parse_range(text: str) -> tuple[float, float]:
    with contextlib.suppress(ValueError):
        black, white = map(float, text.split(","))
        if -math.inf < black < white < math.inf:
            return black, white
    raise UserError(
        f"data.pixel_range is the level of black and a higher one of white, such as 0,4095 or -160,240, not {text!r}."
    )
