"""Models restored from a work directory. Neither the network nor the pretrained weights are needed."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from con2em_jax import console
from con2em_jax.data import decoding
from con2em_jax.data.crops import resize
from con2em_jax.data.prepare import Cache
from con2em_jax.errors import UserError
from con2em_jax.evaluation.predictor import Predictor
from con2em_jax.models.encoders import create_encoder
from con2em_jax.parallel.devices import Devices
from con2em_jax.storage import records
from con2em_jax.storage.checkpoints import PREDICTOR, Checkpoints, DamagedCheckpointError
from con2em_jax.storage.identity import Identity
from con2em_jax.storage.workdir import DIVERGED, DONE


class Model:
    """A trained classifier, as `restore` gives it.

    Attributes:
      classes: the class names, in the order of the outputs.
      step: the updates that made it.
    """

    def __init__(self, identity: Identity, step: int, stored: dict[str, Any]) -> None:
        config, devices = identity.config, Devices(tuple(jax.local_devices()))
        self.classes, self.step = identity.classes, step
        self._image_size, self._side = config.data.image_size, Cache.of(config.data).side
        encoder = create_encoder(config.model.backbone, config.model.dtype)
        self._predictor = Predictor(encoder, devices, config.train.microbatch, config.data.inputs)
        params = {name: stored["params"][name] for name in ("encoder", "head")}
        self._variables = devices.replicate({**stored, "params": params})

    def probabilities(self, images: Iterable[str | os.PathLike[str] | Image.Image]) -> np.ndarray:
        """Class probabilities [n, K] of image files or Pillow images, which are loaded as in evaluation."""
        if isinstance(images, str | os.PathLike | Image.Image):
            raise UserError("probabilities takes a list of images. Put a single image in one.")
        devices, size, queue = self._predictor.devices, self._predictor.batch_size, iter(images)
        found = [np.empty((0, len(self.classes)), np.float32)]
        while batch := [self._load(image) for _, image in zip(range(size), queue, strict=False)]:
            padded = np.stack(batch)[np.minimum(devices.places(size), len(batch) - 1)]
            logits = self._predictor.logits(self._variables, devices.distribute(padded))
            found.append(np.asarray(jax.nn.softmax(logits))[: len(batch)])
        return np.concatenate(found)

    def _load(self, image: str | os.PathLike[str] | Image.Image) -> np.ndarray:
        try:
            if isinstance(image, Image.Image):
                return resize(decoding.load(image, self._side), self._image_size)
            with Path(image).open("rb") as file:
                return resize(decoding.load(file, self._side), self._image_size)
        except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow raises the last two for damage too
            raise UserError(f"Cannot read the image {image}: {error}") from error


def restore(workdir: str | os.PathLike[str], step: int | None = None) -> Model:
    """The model of a run, at its selected step or at another one that it kept."""
    path = Path(workdir).expanduser()
    return restore_as(Identity.read(path), path, step)


def restore_as(identity: Identity, path: Path, step: int | None) -> Model:
    """`restore`, with the settings of `identity`."""
    checkpoints = Checkpoints(path)
    if step is None:
        if (path / DIVERGED).exists():
            raise UserError(f"The run in {path} diverged, so it has no result. Name one of its steps with --step.")
        if not (written := records.read(path)):
            raise UserError(f"The run in {path} has not reached its first evaluation. Train it further.")
        step = records.select(written)["step"]
    kept = f"The steps kept are: {', '.join(map(str, checkpoints.steps())) or 'none'}."
    if step not in checkpoints.steps():
        raise UserError(f"{path} has no checkpoint of step {step}. {kept}")
    if not (path / DONE).exists():
        reached = checkpoints.steps()[-1]
        console.warn(f"this run is unfinished: it has reached step {reached} of {identity.config.train.steps}.")
    try:
        return Model(identity, step, checkpoints.restore(step, [PREDICTOR])[0][PREDICTOR])
    except DamagedCheckpointError as error:
        raise UserError(f"{error} Restore it from a copy, or choose another --step. {kept}") from error
