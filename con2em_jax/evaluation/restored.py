"""Models restored from a work directory. Neither the network nor the pretrained weights are needed."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from con2em_jax import console, files, user_code
from con2em_jax.data import decoding
from con2em_jax.data.crops import resize
from con2em_jax.data.prepare import Cache
from con2em_jax.errors import UserError
from con2em_jax.evaluation.predictor import Predictor
from con2em_jax.methods import find_method
from con2em_jax.models.encoders import create_encoder
from con2em_jax.parallel.devices import Devices
from con2em_jax.storage import records
from con2em_jax.storage.checkpoints import PREDICTOR, Checkpoints, DamagedCheckpointError
from con2em_jax.storage.identity import Identity
from con2em_jax.storage.layout import DIVERGED, DONE, DROPPED

PathLike = str | os.PathLike[str]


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
        method = find_method(config.method.name if identity.own_predictor else "erm")
        self._predictor = Predictor(encoder, method, config, devices)
        self._variables = devices.replicate(stored)

    def probabilities(self, images: Iterable[PathLike | Image.Image]) -> np.ndarray:
        """Class probabilities [n, K] of image files or Pillow images, which are loaded as in evaluation.

        ARM adapts to the images that come with each one, so give it one site's, in an order that mixes the classes.
        """
        if isinstance(images, str | os.PathLike | Image.Image):
            raise UserError("probabilities takes a list of images. Put a single image in one.")
        devices, size, queue = self._predictor.devices, self._predictor.batch_size, iter(images)
        found = [np.empty((0, len(self.classes)), np.float32)]
        while batch := [self._load(image) for _, image in zip(range(size), queue, strict=False)]:
            places = devices.places(size)
            padded = np.stack(batch)[np.minimum(places, len(batch) - 1)]
            logits, _ = self._predictor.answer(self._variables, devices.distribute((padded, places < len(batch))))
            found.append(np.asarray(jax.nn.softmax(logits))[: len(batch)])
        return np.concatenate(found)

    def _load(self, image: PathLike | Image.Image) -> np.ndarray:
        try:
            if isinstance(image, Image.Image):
                return resize(decoding.load(image, self._side), self._image_size)
            with Path(image).open("rb") as file:
                return resize(decoding.load(file, self._side), self._image_size)
        except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow raises the last two for damage too
            raise UserError(f"Cannot read the image {image}: {error}") from error


def restore(
    workdir: PathLike, step: int | None = None, *, method: PathLike | None = None, backbone: PathLike | None = None
) -> Model:
    """The model of a run, at its selected step or at another one that it kept.

    A work directory can't make us run a file. So if the run had your own encoder, or your own method with a predictor
    of its own, give that file again as `backbone` or `method`.
    """
    path = Path(workdir).expanduser()
    return restore_as(Identity.read(path), path, step, method, backbone)


def restore_as(
    identity: Identity, path: Path, step: int | None, method: PathLike | None, backbone: PathLike | None
) -> Model:
    """`restore`, with the settings of `identity`."""
    config, checkpoints = identity.config, Checkpoints(path)
    config.method.name = _named_again("method.name", config.method.name, method, needed=identity.own_predictor)
    config.model.backbone = _named_again("model.backbone", config.model.backbone, backbone, needed=True)
    if step is None:
        if (path / DIVERGED).exists():
            raise UserError(f"The run in {path} diverged, so it has no result. Name one of its steps with --step.")
        if not (written := records.read(path)):
            raise UserError(f"The run in {path} has not reached its first evaluation. Train it further.")
        step = records.select(written)["step"]
    kept = f"The steps kept are: {', '.join(map(str, checkpoints.steps())) or 'none'}."
    if (path / DROPPED).exists() and not checkpoints.steps():
        raise UserError(f"The weights in {path} were dropped to save space. Train its config again, in a new folder.")
    if step not in checkpoints.steps():
        raise UserError(f"{path} has no checkpoint of step {step}. {kept}")
    if not (path / DONE).exists():
        reached = checkpoints.steps()[-1]
        console.warn(f"this run is unfinished: it has reached step {reached} of {identity.config.train.steps}.")
    try:
        model = Model(identity, step, checkpoints.restore(step, [PREDICTOR])[0][PREDICTOR])
    except DamagedCheckpointError as error:
        raise UserError(f"{error} Restore it from a copy, or choose another --step. {kept}") from error
    if method or backbone:
        if method or not user_code.is_file(config.method.name):
            identity.warn_of_other_code(config)
        with user_code.blaming(Path(backbone or method or "")):
            model.probabilities([Image.new("RGB", (8, 8))])  # a file that doesn't fit the weights fails here
    return model


def _named_again(key: str, stored: str, given: PathLike | None, needed: bool) -> str:
    """The value for `key`, which stands for a file to run only if the caller has named it."""
    if given is None:
        if needed and user_code.is_file(stored):
            raise UserError(
                f"This model needs the code in {stored!r}, and a work directory can't make us run a file."
                f" If you trust it, name it: --config.{key}=FILE."
            )
        return stored
    given = os.fspath(given)
    if given != stored and not (user_code.is_file(given) and user_code.is_file(stored)):
        raise UserError(f"This run's {key} is {stored!r}, not {given!r}.")
    return str(files.absolute(given)) if user_code.is_file(given) else given
