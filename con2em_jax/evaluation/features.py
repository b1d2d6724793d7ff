"""For `model.frozen`: each image's features, computed once and kept beside the prepared data."""

import contextlib
import hashlib
import io
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from con2em_jax import console, files, user_code
from con2em_jax.data.batches import evaluation_batch, read_ahead
from con2em_jax.data.colour import normalise
from con2em_jax.data.dataset import Dataset
from con2em_jax.data.workers import count_workers
from con2em_jax.errors import UserError
from con2em_jax.evaluation.predictor import few_images_at_once
from con2em_jax.models.encoders import create_encoder
from con2em_jax.models.precision import widen
from con2em_jax.parallel.devices import Devices, gather
from con2em_jax.parallel.memory import explain_exhaustion

Features = list[np.ndarray]  # for each domain, [images, F]
_PIECE = 192  # images in a file, and so the most that a kill can cost


def frozen_features(config: ConfigDict, dataset: Dataset, variables: Mapping[str, Any]) -> Features:
    """Of whole, unaugmented pictures, by the encoder with these variables. Concurrent processes share the work."""
    folder = dataset.folder.with_name(f"{dataset.folder.name}-features") / _key(config, variables)
    sizes = list(dataset.sizes.values())
    examples = np.array([(domain, row) for domain, size in enumerate(sizes) for row in range(size)])
    pieces = {folder / f"{start}.npz": examples[start : start + _PIECE] for start in range(0, len(examples), _PIECE)}

    if missing := [path for path in pieces if _read(path) is None]:
        with files.writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
        encode = _encoder(config, dataset, variables)
        ends = dict(zip(missing, itertools.accumulate(len(pieces[path]) for path in missing), strict=True))
        with console.progress(None, "Encoding", total=ends[missing[-1]], unit="image", smoothing=0.05) as bar:
            for path in _claim_each(missing):
                if _read(path) is None:
                    np.savez(content := io.BytesIO(), features=encode(pieces[path]))  # a zip file has a checksum
                    files.write_atomically(path, content.getvalue())
                bar.update(max(ends[path] - bar.n, 0))  # earlier pieces are made, or in another process's hands
    return np.split(np.concatenate([_read(path) for path in pieces]), np.cumsum(sizes)[:-1])


def _claim_each(paths: Sequence[Path]) -> Iterator[Path]:
    """Gives each path under its lock. Those that another process holds come last, so processes share the work."""
    taken = []
    for path in paths:
        try:
            with filelock.FileLock(path.with_suffix(".lock"), blocking=False):
                yield path
        except filelock.Timeout:
            taken.append(path)
    for path in taken:
        with filelock.FileLock(path.with_suffix(".lock")):
            yield path


def _encoder(config: ConfigDict, dataset: Dataset, variables: Any) -> Callable[[np.ndarray], np.ndarray]:
    """A function from (domain, row) pairs [n, 2] to features [n, F]."""
    devices, encoder = Devices(tuple(jax.local_devices())), create_encoder(config.model.backbone, config.model.dtype)
    share = few_images_at_once(config)
    size, variables = devices.count * share, devices.replicate(variables)

    @devices.pmap
    def features(variables: Any, pixels: jax.Array) -> jax.Array:
        found: Any = encoder.apply(variables, normalise(pixels, config.data.inputs))
        return gather(widen(found), size, axis=0)

    def encode(examples: np.ndarray) -> np.ndarray:
        def load(start: int) -> Any:
            padded = examples[np.minimum(start + devices.places(size), len(examples) - 1)]
            return devices.distribute(evaluation_batch(dataset, padded, config.data.image_size))

        starts, workers = range(0, len(examples), size), count_workers(config.data.workers)
        with explain_exhaustion(share), read_ahead(load, starts, workers) as batches:
            found = np.concatenate([features(variables, batch) for batch in batches])[: len(examples)]
        if not np.isfinite(found).all():
            raise UserError("The encoder's features are not finite. Check model.weights and model.dtype.")
        return found

    return encode


def _read(path: Path) -> np.ndarray | None:
    with contextlib.suppress(Exception), np.load(path) as arrays:  # a damaged piece is made again
        return arrays["features"]
    return None


def _key(config: ConfigDict, variables: Mapping[str, Any]) -> str:
    """Of all that decides the features, besides the data."""
    backbone = config.model.backbone
    code = Path(backbone).read_text(errors="replace") if user_code.is_file(backbone) else backbone
    digest = hashlib.sha256(json.dumps([code, config.model.dtype, config.data.image_size, config.data.inputs]).encode())
    for _, array in sorted(traverse_util.flatten_dict(variables).items()):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]
