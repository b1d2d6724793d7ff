"""Models restored from a work directory. Neither the network nor the pretrained weights are needed."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from con2em_jax import console
from con2em_jax.config import SETTINGS
from con2em_jax.data import images as pictures
from con2em_jax.data import prepare
from con2em_jax.data.dataset import Dataset
from con2em_jax.data.splits import find_targets, split
from con2em_jax.errors import UserError
from con2em_jax.evaluation import summary
from con2em_jax.evaluation.predictor import Predictor
from con2em_jax.evaluation.scores import Scorer, mean_accuracy
from con2em_jax.models.encoders import create_encoder
from con2em_jax.parallel.devices import Devices
from con2em_jax.parallel.memory import explain_exhaustion
from con2em_jax.storage import records
from con2em_jax.storage.checkpoints import PREDICTOR, Checkpoints, DamagedCheckpointError
from con2em_jax.storage.identity import Identity, data_differences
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
        self._image_size = config.data.image_size
        encoder = create_encoder(config.model.backbone, config.model.dtype)
        self._predictor = Predictor(encoder, devices, config.train.microbatch)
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
            shown = (
                pictures.as_shown(image)
                if isinstance(image, Image.Image)
                else pictures.decode(Path(image).read_bytes())
            )
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise UserError(f"Cannot read the image {image}: {error}") from error
        return pictures.resize(shown, self._image_size)


def restore(workdir: str | os.PathLike[str], step: int | None = None) -> Model:
    """The model of a run, at its selected step or at another one that it kept."""
    path = Path(workdir).expanduser()
    return _restore(path, Identity.read(path), step)


def _restore(path: Path, identity: Identity, step: int | None) -> Model:
    checkpoints = Checkpoints(path)
    if step is None:
        if (path / DIVERGED).exists():
            raise UserError(f"The run in {path} diverged, so it has no result. Name one of its steps with --step.")
        if (step := _selected_step(path)) is None:
            raise UserError(f"The run in {path} has not reached its first evaluation. Train it further.")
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


def evaluate(
    workdir: str | os.PathLike[str],
    step: int | None = None,
    *,
    root: str | os.PathLike[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    microbatch: int | None = None,
) -> dict[str, Any]:
    """Scores a run afresh. Returns the keys of `summary.json`, with the `step` scored and accuracy `by_domain`.

    Args:
      workdir: the run.
      step: by default, the selected one.
      root: where the run's data is now, if it has moved.
      cache_dir: where to keep the prepared data, if not where the run did.
      microbatch: the most images that a device encodes at once, if not the run's `train.microbatch`.
    """
    path = Path(workdir).expanduser()
    identity = Identity.read(path)
    config = identity.config
    if microbatch is not None:
        config.train.microbatch = SETTINGS["train.microbatch"].check("train.microbatch", microbatch)
    model = _restore(path, identity, step)
    workers = prepare.count_workers(config.data.workers)
    dataset = _find_data(identity, root, cache_dir, workers)
    splits = split(dataset, find_targets(config.data.test_domains, dataset.domains), config.trial)

    parts, sources = splits.validation + splits.test, len(splits.validation)
    with explain_exhaustion(model._predictor.batch_size // jax.local_device_count()):
        scores = Scorer(model._predictor, splits, config.data.image_size, workers)(model._variables, parts)
    accuracies = [score.accuracy for score in scores[sources:]]
    selected = _selected_step(path) or model.step
    by_domain = {
        dataset.domains[part.domain]: summary.describe(score, "validation" if i < sources else "test", splits.classes)
        for i, (part, score) in enumerate(zip(parts, scores, strict=True))
    }
    result = summary.summarise(splits, config.train.steps, selected, mean_accuracy(scores[:sources]), accuracies)
    return result | {"step": model.step, "by_domain": by_domain}


def _selected_step(workdir: Path) -> int | None:
    written = records.read(workdir)
    return records.select(written)["step"] if written else None


def _find_data(identity: Identity, root: Any, cache_dir: Any, workers: int) -> Dataset:
    """The data that the run was trained on: its prepared copy if that is at hand, else from the files."""
    data = identity.config.data
    if cache_dir is None:  # the run's own may be on another machine
        cache_dir = data.cache_dir if Path(data.cache_dir).is_dir() else ""
    cache_dir = cache_dir and str(Path(cache_dir).expanduser().resolve())
    if root is None:
        if dataset := prepare.find_prepared(identity.data["fingerprint"], cache_dir):
            return dataset
        if not Path(data.root).exists():
            raise UserError(f"The run's data is no longer at {data.root}. Say where it is: --config.data.root=FOLDER.")
    root = str(Path(root or data.root).expanduser().resolve())
    dataset = prepare.prepare(prepare.find_collection(data.name, root), cache_dir, workers)
    if differences := data_differences(identity.data, dataset.describe()):
        listed = "".join(f"\n  {line}" for line in differences)
        raise UserError(f"{root} is not the run's data:{listed}\nSay where that is: --config.data.root=FOLDER.")
    return dataset
