"""Stores a model for other machines and libraries, without anything of its training data."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.features import probe
from con2em_jax.inference.card import CARD, card
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Picture
from con2em_jax.inference.onnx_file import onnx_file
from con2em_jax.inference.restore import open_model, restore
from con2em_jax.inference.rounding import in_int8, real_pictures
from con2em_jax.inference.serialized import SerializedNetwork, serialize
from con2em_jax.inference.stored import save_model
from con2em_jax.runtime import console
from con2em_jax.storage import models
from con2em_jax.storage.models import Origin, claim


def export(
    workdir: PathLike,
    out: PathLike | None = None,
    step: int | None = None,
    *,
    method: PathLike | None = None,
    backbone: PathLike | None = None,
    onnx: bool = False,
    jax: bool = False,
    int8: bool = False,
    images: PathLike | None = None,
) -> Path:
    """Exports the model in `workdir`, and returns the export's folder. It holds no path, picture or setting.

    The weights are stored once: as timm or transformers load them if they have such a model, and inside a serialized
    JAX function if the model needs a file of yours. An earlier export of the same run or fit is replaced, and any
    other model is left alone. `step`, `method` and `backbone` are as for `restore`.

    Args:
      out: the folder to write. By default it is `export` in the work directory.
      onnx: whether to write `model.onnx` too.
      jax: whether to write the JAX function `model.jax` too.
      int8: whether to round a float transformer to int8, which makes `model.onnx` a quarter of the size.
      images: real pictures to check int8 on. By default they are those that the model was adapted or fitted to.
    """
    path = files.local(workdir)
    folder = files.local(out) if out else path / "export"
    model, origin = open_model(path, step, method=method, backbone=backbone)
    pictures = real_pictures(model, origin, files.local(images) if images else None) if int8 or images else []
    if int8:
        model, origin = in_int8(model, origin, pictures)

    with claim(folder, "export") as earlier:
        if earlier and earlier.source != origin.source:
            # An export that names no source is taken for that of the work directory which it lies in.
            is_at_home = earlier.source is None and folder.resolve().parent == path.resolve()
            if not (is_at_home or _loses_nothing(folder, model)):
                raise UserError(
                    f"{folder} holds the export of another model, which was left alone. Choose another --out, or delete"
                    " that folder."
                )
        write_export(model, folder, origin, onnx=onnx, jax=jax, pictures=pictures)
    return folder


def write_export(
    model: Model,
    folder: Path,
    origin: Origin | None = None,
    *,
    onnx: bool = False,
    jax: bool = False,
    pictures: Sequence[Picture] = (),
) -> None:
    """Stores the model in the forms that `export` describes, with only the public part of its origin.

    The ONNX file is checked on these `pictures` too.
    """
    origin = origin or Origin(ConfigDict(), {})
    network, more_forms = model.network, {CARD: card(model, origin.figures)}
    if onnx:
        more_forms[models.ONNX] = onnx_file(model, pictures)
    if not network.is_built_in:
        content = serialize(model, with_features=model.cells is not None)  # which `unknown` and `adapt` work on
        function = SerializedNetwork.of(content, network.image_size, network.head.test_batch)
        model = dataclasses.replace(model.uncalibrated(), network=function)
        console.note(
            "This model has code of yours, so its export is a JAX function. JAX promises to load that for six months:"
            " keep the model, to export it again."
        )
    elif jax:
        more_forms[models.FUNCTION] = serialize(model)
    public = Origin(ConfigDict(), {}, origin.source, origin.rehearsal, command="export", figures=origin.figures)
    save_model(model, public, folder, checked=more_forms, for_torch=True)


def _loses_nothing(folder: Path, model: Model) -> bool:
    """Tells whether the export in `folder` answers as `model` does, or names no source and can no longer answer."""
    index, size = models.read_index(folder), model.network.image_size
    if (index["classes"], index["image_size"]) != (model.classes, size):
        return False
    pictures = [model.load(Image.fromarray(pixels)) for pixels in probe.pictures(size)]
    try:
        exported = restore(folder).logits(pictures)
    except UserError:
        return index["source"] is None
    return np.allclose(exported, model.logits(pictures), rtol=1e-4, atol=1e-4)
