"""The batches of a run, read ahead onto the devices, and what to do if they come too slowly."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base.errors import indented
from con2em_jax.data.pipeline.batches import Pictures, Sampler, read_ahead
from con2em_jax.data.pipeline.dataset import Dataset
from con2em_jax.data.pipeline.splits import Part, Splits
from con2em_jax.data.settings import cropper_of
from con2em_jax.data.sources.catalog import BENCHMARKS
from con2em_jax.features.datasets import Stored
from con2em_jax.methods import find_method
from con2em_jax.runtime import console
from con2em_jax.runtime.devices import Devices
from con2em_jax.runtime.memory import free_host_memory
from con2em_jax.runtime.threads import count_workers

_SHARE_OF_FREE = 1 / 4  # of the host's memory, at most, for decoded pictures
HIGH_WAIT, LONG_ENOUGH = 0.25, 20  # a share of the time, and the seconds over which it means something


class Feed:
    """Gives batches of augmented crops, or of what is `stored` in their place. `data` holds the `data.*` settings."""

    def __init__(self, data: ConfigDict, dataset: Dataset, sampler: Sampler, stored: Stored | None = None) -> None:
        self._data, self._sampler, self.stored, self.pictures = data, sampler, stored, Pictures(dataset)
        self.devices = sampler.devices
        self.workers = 1 if stored else count_workers(data.workers)  # what is stored needs no decoding
        self._has_advised = False
        self.leave_room(0)

    @classmethod
    def of(cls, config: ConfigDict, splits: Splits, devices: Devices, views: int, stored: Stored | None) -> "Feed":
        """Returns the feed of a run, which draws from the training part of each source domain."""
        train, parts = config.train, training_parts(config, splits)
        with_ids = find_method(config.method.name).needs_ids
        sampler = Sampler(parts, train.batch_size, config.seed, devices, train.class_balanced, views, with_ids)
        return cls(config.data, splits.dataset, sampler, stored)

    @contextlib.contextmanager
    def batches(self, steps: range) -> Iterator[Iterator[Any]]:
        """Gives the batches of these steps, which workers prepare ahead.

        The workers only copy to the devices. Programs start from the caller's thread, in one order on all of them.
        """
        if self.stored:
            load = functools.partial(self._sampler.features, self.stored.views)
            with read_ahead(load, steps, self.workers) as batches:
                yield batches
        else:
            cropper = cropper_of(self._data)
            with read_ahead(
                functools.partial(self._sampler.crops, self.pictures, cropper), steps, self.workers
            ) as crops:
                yield map(self._sampler.images, crops)

    def leave_room(self, needed: int) -> None:
        """Bounds the decoded pictures, given the bytes of the host that a step needs."""
        self.pictures.limit = int(min(1e9 * self._data.memory_gb, _SHARE_OF_FREE * (free_host_memory() - needed)))

    def advise(self, waiting: float, seconds: float) -> None:
        """Says once what to do, if the device has spent much of these seconds `waiting` for pictures."""
        if waiting > HIGH_WAIT and seconds > LONG_ENOUGH and not (self._has_advised or self.stored):
            console.warn(f"the device waited for input {waiting:.0%} of the time.{indented(self.cures())}")
            self._has_advised = True

    def cures(self) -> list[str]:
        """Returns the cures for a device that waits, the likeliest first."""
        cures = [f"Give the run more cores: it decodes on {self.workers}, as data.workers and the machine allow."]
        if self.pictures.is_full:
            kept = f"{self.pictures.size / 1e9:.1f} GB"
            cures.insert(0, f"Raise data.memory_gb and the run's memory: {kept} does not hold all decoded pictures.")
            if self._data.name in BENCHMARKS and not self._data.shrink_benchmark:
                cures.insert(0, "If the photos are large, shrink them once: data.shrink_benchmark=true, in a new run.")
        return cures


def training_parts(config: ConfigDict, splits: Splits) -> list[Part]:
    """Returns what a run draws its batches from, for each source domain."""
    return list(map(_joined, splits.train, splits.validation)) if config.train.on_all else splits.train


def _joined(training: Part, validation: Part) -> Part:
    rows = np.concatenate([training.rows, validation.rows])
    return dataclasses.replace(training, rows=rows, labels=np.concatenate([training.labels, validation.labels]))
