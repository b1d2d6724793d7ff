"""A task: a data set, the domains that are held out, and the split. Every command that reads data is handed one."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError, indented
from con2em_jax.data.checks.findings import Finding, check, left_out
from con2em_jax.data.checks.listing import introduce
from con2em_jax.data.images.scales import Sample, choose_scales
from con2em_jax.data.pipeline.dataset import Dataset
from con2em_jax.data.pipeline.groups import take_given_split
from con2em_jax.data.pipeline.prepare import Cache
from con2em_jax.data.pipeline.splits import Splits, official_split, split
from con2em_jax.data.settings import has_latest_rules
from con2em_jax.data.sources import names
from con2em_jax.data.sources.catalog import BENCHMARKS, find_targets, official_metric
from con2em_jax.data.sources.collection import Account, Collection
from con2em_jax.data.sources.locate import find_collection
from con2em_jax.data.sources.options import Options
from con2em_jax.runtime import console
from con2em_jax.storage.identity import data_differences


@dataclasses.dataclass(frozen=True)
class Task:
    """Its domains are known at once. Its images are prepared on first use, so that quick checks can come first.

    Attributes:
      data: the `data.*` settings.
      trial: seeds the split.
      targets: indices into `domains`.
      account: how the files were understood, if they were listed.
    """

    data: ConfigDict
    trial: int
    domains: Sequence[str]
    targets: Sequence[int]
    prepare: Callable[[], Dataset]
    account: Account | None = None

    @classmethod
    def find(cls, data: ConfigDict, trial: int, quiet: bool = False) -> "Task":
        """Lists the images that the settings name, and opens none. Unless `quiet`, says what it understood."""
        collection = find_collection(data.name, data.root, trial, Options.of(data))
        if not quiet:
            introduce(collection)
        targets = find_targets(data.test_domains, collection.domains)
        prepare = functools.partial(_prepare, data, collection, targets)
        return cls(data, trial, collection.domains, targets, prepare, collection.account)

    @classmethod
    def cached(cls, data: ConfigDict, trial: int, described: Mapping[str, Any]) -> "Task | None":
        """The task of a stored run, if the cache has the data that it `described`. The files need not be at hand."""
        cache = _cache_for(data, described.get("scales", ()))
        dataset = cache.find(described["fingerprint"])
        if dataset is None:
            return None
        dataset = dataclasses.replace(dataset, scales=cache.reading.scales)
        return cls(data, trial, dataset.domains, find_targets(data.test_domains, dataset.domains), lambda: dataset)

    @classmethod
    def find_again(cls, data: ConfigDict, trial: int, described: Mapping[str, Any]) -> "Task":
        """The task of a stored run, from the files. Raises unless they are those that it `described`."""
        cure = "--config.data.root=FOLDER"
        if not Path(data.root).exists():
            raise UserError(f"The run's data is not at {data.root}. Say where it is: {cure}.")
        collection = find_collection(data.name, data.root, trial, Options.of(data))
        introduce(collection)
        dataset = _prepare_on_scales(data, collection, described.get("scales", ()))
        if differences := data_differences(described, dataset.describe()):
            raise UserError(
                f"{data.root or 'The data found'} is not the run's data:{indented(differences)}\n"
                f"Say where that is: {cure}. To score new images, use --data."
            )
        return cls(data, trial, dataset.domains, find_targets(data.test_domains, dataset.domains), lambda: dataset)

    def holding_out(self, domain: int) -> "Task":
        return dataclasses.replace(self, targets=[domain], prepare=lambda: self._prepared)

    @property
    def num_sources(self) -> int:
        validating = 1 if official_metric(self.data.name) else 0
        return len(self.domains) - len(self.targets) - validating

    @functools.cached_property
    def dataset(self) -> Dataset:
        return take_given_split(self._prepared)[0]

    @functools.cached_property
    def splits(self) -> Splits:
        if metric := official_metric(self.data.name):
            return official_split(self._prepared, metric)
        data = self.data
        return split(self._prepared, self.targets, self.trial, data.group_pattern, data.holdout, has_latest_rules(data))

    def findings(self) -> list[Finding]:
        return check(self.splits, BENCHMARKS.get(self.data.name)) + left_out(self.account)

    @functools.cached_property
    def _prepared(self) -> Dataset:
        return self.prepare()


def _prepare(data: ConfigDict, collection: Collection, targets: Sequence[int]) -> Dataset:
    """Deep pictures are prepared twice: the first time tells their levels, from which their scales are chosen."""
    dataset = Cache.of(data).prepare(collection)
    if not has_latest_rules(data) or data.pixel_range:
        return dataset
    _, given = take_given_split(dataset)
    samples = [
        Sample(domain, dataset.labels[domain][row], extent)
        for (domain, row), extent in dataset.extents
        if domain not in targets and not (given and given[domain][row] == names.TEST)
    ]
    scales = choose_scales(samples)
    for scale in scales:
        unit = " Hounsfield units" if scale.in_hounsfield else ""
        console.note(f"Deep pictures share a scale from {scale.black:.6g} to {scale.white:.6g}{unit}.")
    if not scales and any(dataset.extents):
        console.note("Each deep picture is scaled by its own range. If the level is the signal, set data.pixel_range.")
    return _prepare_on_scales(data, collection, scales) if scales else dataset


def _prepare_on_scales(data: ConfigDict, collection: Collection, scales: Iterable[Sequence]) -> Dataset:
    cache = _cache_for(data, scales)
    return dataclasses.replace(cache.prepare(collection), scales=cache.reading.scales)


def _cache_for(data: ConfigDict, scales: Iterable[Sequence]) -> Cache:
    cache = Cache.of(data)
    return dataclasses.replace(cache, reading=cache.reading.with_scales(scales))
