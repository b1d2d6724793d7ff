"""Models restored from a work directory or an export. Neither the network nor the pretrained weights are needed."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from con2em_jax import console, files, user_code
from con2em_jax.data.prepare import Cache
from con2em_jax.errors import UserError
from con2em_jax.evaluation.model import Model, PathLike
from con2em_jax.evaluation.predictor import Predictor, encoder_variables, few_images_at_once
from con2em_jax.methods import find_method
from con2em_jax.methods.contract import Method
from con2em_jax.models.encoders import create_encoder
from con2em_jax.parallel.devices import Devices
from con2em_jax.storage import estimates, exports, records
from con2em_jax.storage.checkpoints import PREDICTOR, Checkpoints, DamagedCheckpointError
from con2em_jax.storage.identity import Identity
from con2em_jax.storage.layout import DIVERGED, DONE, DROPPED


@dataclass(frozen=True)
class Restored:
    """All that one step of a run predicts with, on the host."""

    config: ConfigDict
    classes: list[str]
    step: int
    method: Method
    variables: dict[str, Any]  # "params", and the encoder's frozen "stats"
    temperature: float  # divides the logits

    @functools.cached_property
    def encoder(self) -> nn.Module:
        return create_encoder(self.config.model.backbone, self.config.model.dtype)

    @property
    def has_our_encoder(self) -> bool:
        return not user_code.is_file(self.config.model.backbone)

    @property
    def encoder_variables(self) -> dict[str, Any]:
        return encoder_variables(self.variables)

    @property
    def side(self) -> int:
        """To which large photos were shrunk for training."""
        return Cache.of(self.config.data).side

    def as_model(self) -> Model:
        devices = Devices(tuple(jax.local_devices()))
        predictor = Predictor(self.encoder, self.method, self.config, devices, few_images_at_once(self.config))
        variables, places = devices.replicate(self.variables), devices.places(predictor.batch_size)

        def logits(pixels: np.ndarray) -> np.ndarray:
            asked = devices.distribute((pixels[np.minimum(places, len(pixels) - 1)], places < len(pixels)))
            return np.asarray(predictor.answer(variables, asked)[0])[: len(pixels)] / self.temperature

        return Model(self.classes, self.step, self.config.data.image_size, self.side, predictor.batch_size, logits)


def restore(
    workdir: PathLike, step: int | None = None, *, method: PathLike | None = None, backbone: PathLike | None = None
) -> Model:
    """The model of a run, at its selected step or at another one that it kept, or the model of an export.

    A work directory can't make us run a file. So if the run had your own encoder, or your own method with a predictor
    of its own, give that file again as `backbone` or `method`.
    """
    path = Path(workdir).expanduser()
    if exports.is_export(path):
        return _exported(path, step)
    return restore_run(Identity.read(path), path, step, method, backbone).as_model()


def _exported(folder: Path, step: int | None) -> Model:
    index, serialized = exports.read(folder)
    if step not in (None, index["step"]):
        raise UserError(f"{folder} is an export of step {index['step']} alone. Leave out --step.")
    try:
        function = jax.jit(jax.export.deserialize(bytearray(serialized)).call)
    except Exception as error:
        raise UserError(f"This JAX cannot read {folder / exports.FUNCTION}: {error}. Export it again.") from error
    size = index["test_batch"] or few_images_at_once()

    def logits(pixels: np.ndarray) -> np.ndarray:
        padding = 0 if index["test_batch"] else size - len(pixels)  # each new size is compiled, but ARM needs its own
        return np.asarray(function(np.pad(pixels, [(0, padding), (0, 0), (0, 0), (0, 0)])))[: len(pixels)]

    return Model(index["classes"], index["step"], index["image_size"], index["shrink_side"], size, logits)


def restore_run(
    identity: Identity, path: Path, step: int | None, method: PathLike | None, backbone: PathLike | None
) -> Restored:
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
        variables = checkpoints.restore(step, [PREDICTOR])[0][PREDICTOR]
    except DamagedCheckpointError as error:
        raise UserError(f"{error} Restore it from a copy, or choose another --step. {kept}") from error
    calibration = estimates.read(path, config.train.steps).get("calibration") or {"temperature": 1.0}
    predicts = find_method(config.method.name if identity.own_predictor else "erm")
    model = Restored(config, identity.classes, step, predicts, variables, calibration["temperature"])
    if own_files := [os.fspath(name) for name in (backbone, method) if name and user_code.is_file(os.fspath(name))]:
        if method or not user_code.is_file(config.method.name):
            identity.warn_of_other_code(config)
        with user_code.blaming(Path(own_files[0])):
            model.as_model().probabilities([Image.new("RGB", (8, 8))])  # a file that doesn't fit the weights fails here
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
