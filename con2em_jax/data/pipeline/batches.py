"""Batches, read ahead by Grain's threads. A host decodes only the places of a batch that it is given."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import grain
import jax
import numpy as np

from con2em_jax.data.images.crops import Cropper, resize
from con2em_jax.data.images.enlarging import enlarge
from con2em_jax.data.pipeline.dataset import Dataset
from con2em_jax.data.pipeline.splits import Part
from con2em_jax.runtime.devices import Devices

T = TypeVar("T")


class Pictures:
    """Keeps decoded pictures in memory, up to `limit` bytes. `is_full` tells whether it has had to pass one by.

    It keeps the first that it is asked for. Training draws uniformly, so no other choice would be hit more often.
    """

    def __init__(self, dataset: Dataset, limit: int = 0) -> None:
        self.limit, self.size, self.is_full = limit, 0, False
        self._dataset, self._lock = dataset, threading.Lock()
        self._kept: dict[tuple[int, ...], np.ndarray] = {}

    def whole(self, domain: int, row: int) -> np.ndarray:
        """Returns the picture as uint8 [H, W, 3], for training to crop."""
        return self._get((domain, row), lambda: np.asarray(self._dataset.image(domain, row)))

    def resized(self, domain: int, row: int, size: int) -> np.ndarray:
        """Returns the picture as uint8 [size, size, 3], as evaluation sees it."""
        return self._get((domain, row, size), lambda: resize(self._dataset.image(domain, row), size))

    def _get(self, key: tuple[int, ...], make: Callable[[], np.ndarray]) -> np.ndarray:
        if (pixels := self._kept.get(key)) is not None:
            return pixels
        pixels = make()
        with self._lock:
            if self.size + pixels.nbytes > self.limit:
                self.is_full = True
            elif key not in self._kept:
                self._kept[key] = pixels
                self.size += pixels.nbytes
        return pixels


class Draw(NamedTuple):
    """An example that was drawn for a batch."""

    domain: int
    row: int
    label: int
    rng: np.random.Generator  # for its augmentation
    number: int  # among the examples of all the parts


class Crops(NamedTuple):
    """A batch on the devices, of which some images may be still to enlarge."""

    canvases: jax.Array  # uint8 [devices, N, b, size, size, 3]
    extents: jax.Array | None  # [devices, N, b, 3], as `enlarge` takes them, or None if all crops fill their canvases
    labels: jax.Array  # [devices, N, b]
    ids: tuple[jax.Array, ...] = ()  # one array [devices, N, b] if they are asked for


@dataclass(frozen=True)
class Sampler:
    """Draws `batch_size` examples from each source domain, with replacement, and puts this host's on its devices.

    An example depends on the seed, the step, its domain and its place, and on nothing else. So the step count is all
    that a run needs to resume, with any number of workers and devices.
    """

    parts: Sequence[Part]
    batch_size: int
    seed: int
    devices: Devices
    class_balanced: bool = False  # whether each class of a domain is as likely as the others, rather than each image
    views: int = 1  # how many crops an image gives; several get an axis of their own, after b
    with_ids: bool = False  # whether each example's number follows the labels

    def crops(self, pictures: Pictures, cropper: Cropper, step: int) -> Crops:
        """Cuts this step's crops on the host, and puts them on the devices."""
        size, (examples, labels) = cropper.size, self.draw(step)
        shape = labels.shape if self.views == 1 else (*labels.shape, self.views)
        canvases, extents = np.zeros((*shape, size, size, 3), np.uint8), np.zeros((*shape, 3), np.int32)
        by_view = (example for example in examples for _ in range(self.views))
        for index, example in zip(np.ndindex(shape), by_view, strict=True):
            crop = cropper.cut(pictures.whole(example.domain, example.row), example.rng)
            if max(crop.pixels.shape[:2]) > size or crop.pixels.shape[:2] == (size, size):
                crop = cropper.finish(crop)
            height, width, _ = crop.pixels.shape
            canvases[index][:height, :width], extents[index] = crop.pixels, (height, width, crop.mirrored)

        are_full = (extents[..., :2] == size).all()
        on_host: Any = canvases, None if are_full else extents, labels, self._ids(examples, labels.shape)
        return self.devices.distribute(Crops(*on_host))

    def images(self, crops: Crops) -> tuple[jax.Array, ...]:
        """Enlarges the crops on the devices, to uint8 [devices, N, b, size, size, 3] and labels [devices, N, b]."""
        canvases, extents, labels, ids = crops
        return canvases if extents is None else _enlarger(self.devices)(canvases, extents), labels, *ids

    def features(self, views: Sequence[Sequence[np.ndarray]], step: int) -> tuple[Any, ...]:
        """Returns this step's stored features [devices, N, b, ...] and labels [devices, N, b].

        Each example comes from one of the `views` at random. A view has an array [images, ...] for each domain.
        """
        examples, labels = self.draw(step)
        chosen = [views[int(example.rng.integers(len(views)))] for example in examples]
        features = np.array([view[example.domain][example.row] for view, example in zip(chosen, examples, strict=True)])
        by_device = features.reshape(*labels.shape, *features.shape[1:])
        return self.devices.distribute((by_device, labels, *self._ids(examples, labels.shape)))

    def draw(self, step: int) -> tuple[list[Draw], np.ndarray]:
        """Draws this host's examples, and returns them with their labels [devices, N, b], in one order."""
        places, examples = self.devices.places(self.batch_size), []
        shape = (len(places), len(self.parts), places.shape[1])
        firsts = np.cumsum([0, *(len(part.rows) for part in self.parts)])
        for device, source, i in np.ndindex(shape):
            part, rng = self.parts[source], np.random.default_rng([self.seed, step, source, int(places[device, i])])
            pool = part.by_class[rng.integers(len(part.by_class))] if self.class_balanced else range(len(part.rows))
            pick = pool[rng.integers(len(pool))]
            examples.append(Draw(part.domain, part.rows[pick], part.labels[pick], rng, firsts[source] + pick))
        return examples, np.array([example.label for example in examples], np.int32).reshape(shape)

    def _ids(self, examples: Sequence[Draw], shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
        return (np.array([example.number for example in examples], np.int32).reshape(shape),) if self.with_ids else ()


@functools.cache
def _enlarger(devices: Devices) -> Callable[..., jax.Array]:
    """Is a program apart, so that the step is the same whether or not a batch needs it."""

    def enlarge_share(canvases: jax.Array, extents: jax.Array) -> jax.Array:
        return enlarge(canvases.reshape(-1, *canvases.shape[-3:]), extents.reshape(-1, 3)).reshape(canvases.shape)

    return devices.on_each(enlarge_share)


def evaluation_batch(pictures: Pictures, examples: np.ndarray, size: int) -> np.ndarray:
    """Returns whole pictures, uint8 [..., size, size, 3], for (domain, row) pairs [..., 2]."""
    images = [pictures.resized(domain, row, size) for domain, row in examples.reshape(-1, 2)]
    return np.reshape(images, (*examples.shape[:-1], size, size, 3))


@contextlib.contextmanager
def read_ahead(load: Callable[[int], T], indices: range, workers: int) -> Iterator[Iterator[T]]:
    """Gives `load(i)` for each index, in order, while threads work on the next. Pillow releases the GIL."""
    options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=workers + 1)
    batches = iter(grain.MapDataset.source(indices).map(load).to_iter_dataset(options))
    try:
        yield batches
    finally:
        batches.close()
