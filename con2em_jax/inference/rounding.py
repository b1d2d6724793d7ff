"""`export --int8`: rounds a float model's encoder, and measures on real pictures what that changes."""

import dataclasses
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.base.text import counted
from con2em_jax.data.settings import cache_folder
from con2em_jax.data.sources.locate import find_collection
from con2em_jax.data.sources.options import Options
from con2em_jax.encoders.catalog import has_int8
from con2em_jax.inference.inbox import Inbox
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Picture
from con2em_jax.runtime import console
from con2em_jax.runtime.threads import pieces
from con2em_jax.storage.models import Origin

_PICTURES = 200
_LEAST_AGREEMENT = 0.9


def real_pictures(model: Model, origin: Origin, given: Path | None) -> list[Picture]:
    """Samples the `given` pictures, or those that the model was adapted or fitted to, if they are there."""
    data = origin.config.data
    if not (root := given or (origin.adapted["images"] if origin.adapted else data.root)) or not Path(root).exists():
        if given:
            raise UserError(f"{given} does not exist. Give --images a folder of pictures, or a label file.")
        return []
    if given or origin.adapted:
        files = Inbox(model, [str(root)]).files()
    else:
        files = [example.file for example in find_collection(data.name, data.root, options=Options.of(data)).examples()]
    sample = random.Random(0).sample(files, min(len(files), _PICTURES))
    return [picture for _, picture in Inbox(model, sample).pictures("Reading pictures to check on")]


def in_int8(model: Model, origin: Origin, pictures: list[Picture]) -> tuple[Model, Origin]:
    """Returns the model in int8, and its origin with the figures restated."""
    network, encoder = model.network, model.network.encoder
    if encoder.is_int8:
        return model, origin
    if not has_int8(encoder) or network.is_ensemble or network.head.extra_channels:
        raise UserError("--int8 is for a single transformer of ours, such as the default of fit. Leave it out.")
    if not pictures:
        raise UserError("--int8 is checked on real pictures, and the model's own are not here. Add --images=FOLDER.")
    encoder = dataclasses.replace(encoder, module=encoder.module.clone(dtype="float32"), is_int8=True)
    network = dataclasses.replace(network, encoder=encoder, cache=network.cache or cache_folder())
    rounded = dataclasses.replace(model, network=network)

    batches = console.progress(list(pieces(pictures, network.batch_size)), "Comparing with int8", unit="batch")
    same = np.concatenate(
        [model.logits(each).argmax(axis=1) == rounded.logits(each).argmax(axis=1) for each in batches]
    )
    claim = f"In int8, the model kept its answer for {same.sum():,} of {counted(len(same), 'real picture')}."
    if same.mean() < _LEAST_AGREEMENT:
        raise UserError(f"{claim} Nothing was written. Leave out --int8, or fit with --config.model.dtype=int8.")
    claims = [claim, *_restated(origin.figures, 1 - same.mean())]
    console.note(" ".join(claims))
    return rounded, origin._replace(figures={**origin.figures, "claims": [*origin.figures.get("claims", []), *claims]})


def _restated(figures: Mapping[str, Any], changed: float) -> list[str]:
    """Accuracy can move by no more than the share of answers that change."""
    if not (changed and figures):
        return []
    said = [f"So its figures, which were measured before rounding, may be off by {100 * changed:.1f} points more."]
    if interval := figures.get("interval"):
        low, high = max(interval[0] - changed, 0), min(interval[1] + changed, 1)
        said.append(f"The interval for its accuracy is now {math.floor(100 * low)}% to {math.ceil(100 * high)}%.")
    return said
