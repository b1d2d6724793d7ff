"""`train.stored_views`: what an encoder's frozen stages make of each picture, kept in the cache for all runs to share.

View 0 is the whole picture, which is scored, and so is kept in float32. The others are augmented as training would
augment them, and kept in float16. A view follows from the picture and its number, and from no run's seed or target.
Each view of a data set is a folder of the cache, with one array that runs map into memory.
"""

import contextlib
import functools
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.data.images.colour import Recolour
from con2em_jax.data.images.crops import resize
from con2em_jax.data.pipeline.dataset import Dataset, Place
from con2em_jax.data.settings import cache_folder, cropper_of, uses_photo_rules
from con2em_jax.encoders.cut import Cut
from con2em_jax.features import probe
from con2em_jax.features.datasets import Stored, by_domain
from con2em_jax.runtime import console, privacy, threads
from con2em_jax.runtime.devices import few_images_at_once
from con2em_jax.storage import cache_contents, cache_folders, code

_ARRAY = "activations.raw"
_AUGMENTATION = ("crop_area", "flip", "colour_jitter", "greyscale", "randaugment", "randaugment_magnitude")
# Only this code shapes a view, so an edit to a method or to the trainer costs no encoding.
_SOFTWARE = probe.hash_of_software("encoders", "data/images", "features/activations.py")


class Views:
    """Makes and opens the views of one data set, for a run's config and its encoder's `variables`."""

    def __init__(self, config: ConfigDict, dataset: Dataset, cut: Cut, variables: Mapping[str, Any]) -> None:
        self._data, self._dataset, self._cut, self._variables = config.data, dataset, cut, variables
        self._count, self._batch_size = config.train.stored_views, few_images_at_once(config.train.microbatch)
        self._area = privacy.area_of(cache_folder(config.data.cache_dir), cache_contents.ACTIVATIONS)
        self._users_probe = None if cut.encoder.family else _checked_probe(cut, variables)
        one = jax.eval_shape(cut.activations, variables, cut.encoder.blank_image())
        self._shape = (len(dataset.places), *one.shape[1:])

    @contextlib.contextmanager
    def opened(self) -> Iterator[Stored]:
        """Gives all views, and keeps them from being deleted meanwhile. Concurrent processes share the encoding."""
        self._check_size()
        with files.writing_to(self._area):
            privacy.make_private(self._area)
        views: dict[int, np.ndarray] = {}
        with contextlib.ExitStack() as held:
            for waits in (False, True):  # what another process is making comes last
                for view in sorted(set(range(1 + self._count)) - views.keys()):
                    with contextlib.suppress(filelock.Timeout):
                        views[view] = self._open(view, held, waits)
            cache_contents.tidy_hourly(self._area)
            whole, *augmented = (by_domain(views[view], self._dataset) for view in sorted(views))
            yield Stored(whole, augmented)

    def _check_size(self) -> None:
        size = math.prod(self._shape) * sum(_dtype(view).itemsize for view in range(1 + self._count))
        if size > (most := cache_contents.most_bytes()):
            raise UserError(
                f"The stored views would take {size / 1e9:.3g} GB, and the cache is kept to {most / 1e9:g}."
                f" Lower train.stored_views or data.image_size, or raise {cache_contents.SIZE_VARIABLE}."
            )

    def _open(self, view: int, held: contextlib.ExitStack, waits: bool) -> np.ndarray:
        name = self._name(view)
        folder = self._area / f"{name}-{view}"
        if not (hold := cache_folders.hold(folder)):
            label = f"view {view} of {', '.join(self._dataset.domains)}, by {self._cut.encoder.name}"
            with filelock.FileLock(self._area / f"{name}.lock", blocking=waits), files.writing_to(self._area):
                write = functools.partial(self._write, view)
                hold = cache_folders.hold(folder) or cache_folders.make(folder, label, write)
        held.enter_context(hold)
        return np.asarray(np.memmap(folder / _ARRAY, _dtype(view), "r", shape=self._shape))

    def _name(self, view: int) -> str:
        """Returns a hash of all that shapes this view."""
        data, facts = self._data, [self._hash_of_encoding, view]
        if view:
            facts += [*(data[key] for key in _AUGMENTATION), uses_photo_rules(data), code.file_hash(data.augmentation)]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    @functools.cached_property
    def _hash_of_encoding(self) -> str:
        encoder, digests = self._cut.encoder, list(map(self._digest, self._dataset.places))
        users_code = code.file_hash(encoder.name), self._users_probe
        digest = hashlib.sha256(json.dumps([_SOFTWARE, encoder.as_json(), users_code, digests]).encode())
        for _, array in sorted(self._cut.first_variables(self._variables).items()):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def _digest(self, place: Place) -> str:
        domain, row = place
        return self._dataset.digests[domain][row]

    def _write(self, view: int, folder: Path) -> None:
        places, workers = self._dataset.places, threads.count_workers(self._data.workers)
        cropper = cropper_of(self._data)

        def load(place: Place) -> tuple[np.ndarray, np.ndarray]:
            """Returns the picture's pixels, and the key that recolours them."""
            image, rng = self._dataset.image(*place), np.random.default_rng([int(self._digest(place)[:16], 16), view])
            pixels = cropper(image, rng) if view else resize(image, cropper.size)
            return pixels, rng.integers(2**32, size=2, dtype=np.uint32)

        recolour = Recolour(self._data.colour_jitter, self._data.greyscale) if view else Recolour(0, 0)
        pictures, title = threads.ahead(load, places, workers), f"Encoding view {view + 1} of {1 + self._count}"
        shown = console.progress(pictures, title, total=len(places), unit="image")
        with (folder / _ARRAY).open("wb") as file:
            for batch in threads.pieces(shown, self._batch_size):
                padded = batch + batch[-1:] * (self._batch_size - len(batch))
                activations = self._encode(recolour, self._on_device, *map(np.stack, zip(*padded, strict=True)))
                file.write(_narrowed(np.asarray(activations)[: len(batch)], _dtype(view)).tobytes())

    @functools.cached_property
    def _on_device(self) -> Any:
        return jax.device_put(self._variables)

    @functools.cached_property
    def _encode(self) -> Any:
        def encode(recolour: Recolour, variables: Any, pixels: jax.Array, keys: jax.Array) -> jax.Array:
            images = self._cut.encoder.preprocessing.standardise(jax.vmap(recolour)(pixels, keys))
            return self._cut.activations(variables, images)

        return jax.jit(encode, static_argnums=0)


def _dtype(view: int) -> np.dtype:
    return np.dtype("<f2" if view else "<f4")


def _narrowed(activations: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if not np.abs(activations).max() <= np.finfo(dtype).max:
        raise UserError("The activations are too large to store. Check model.weights, or set train.stored_views to 0.")
    return activations.astype(dtype)


def _checked_probe(cut: Cut, variables: Mapping[str, Any]) -> str:
    """Raises unless a user's encoder can be cut. Returns a hash of what it does, since its code may import anything."""
    encoder = cut.encoder
    images = encoder.preprocessing(jnp.stack(probe.pictures(encoder.preprocessing.size)))
    with contextlib.suppress(IndexError, AttributeError):  # no submodule ends the stages, or it gives no array
        activations = jax.jit(cut.activations)(variables, images)
        whole, resumed = jax.jit(encoder.module.apply)(variables, images), jax.jit(cut.apply)(variables, activations)
        if probe.agree(np.asarray(whole), np.asarray(resumed)):
            return hashlib.sha256(np.asarray(activations).tobytes()).hexdigest()
    raise UserError(
        f"{encoder.name} can't go on from stored activations, since its later layers need more than the output of its"
        " last frozen submodule. Make each stage one submodule, or set train.stored_views to 0."
    )
