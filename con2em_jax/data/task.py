"""A task: a data set, the domains that are held out, and the split. Every command that reads data is handed one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError, indented
from con2em_jax.data.checks.findings import Finding, check, left_out
from con2em_jax.data.checks.listing import introduce
from con2em_jax.data.images.scales import DeepPicture, choose_scales
from con2em_jax.data.pipeline.dataset import Dataset
from con2em_jax.data.pipeline.prepare import Cache
from con2em_jax.data.pipeline.splits import Splits, official_split, split
from con2em_jax.data.settings import uses_photo_rules
from con2em_jax.data.sources import names
from con2em_jax.data.sources.catalog import BENCHMARKS, find_targets, official_metric
from con2em_jax.data.sources.examples import Account, Collection
from con2em_jax.data.sources.locate import find_collection
from con2em_jax.data.sources.options import Options
from con2em_jax.data.sources.plain_table import WAY_OUT
from con2em_jax.runtime import console
from con2em_jax.storage.identity import data_differences


@dataclasses.dataclass(frozen=True)
class Task:
    """Knows its domains at once, and prepares its images on first use, so that quick checks can come first."""

    data: ConfigDict  # the `data.*` settings
    trial: int  # seeds the split
    domains: Sequence[str]
    targets: Sequence[int]  # indices into `domains`
    prepare: Callable[[], Dataset]
    account: Account | None = None  # how the files were understood, if they were listed

    @classmethod
    def find(cls, data: ConfigDict, trial: int, quiet: bool = False) -> "Task":
        """Lists the images that the settings name, and opens none. Unless `quiet`, says what it understood."""
        collection = find_collection(data.name, data.root, trial, Options.of(data))
        if not quiet:
            introduce(collection)
        if collection.account and len(classes := collection.class_spellings(collection.examples())) == 1:
            raise UserError(  # before any file is decoded
                f"The data has only one class, {classes[0][0]!r}. Lay the images out as ROOT/site/class/image, or say"
                f" what is what with --layout or --columns.\n{WAY_OUT}"
            )
        targets = find_targets(data.test_domains, collection.domains)
        prepare = functools.partial(_prepare, data, collection, targets)
        return cls(data, trial, collection.domains, targets, prepare, collection.account)

    @classmethod
    def cached(cls, data: ConfigDict, trial: int, described: Mapping[str, Any]) -> "Task | None":
        """Returns a stored run's task, if the cache has the data that it `described`. The files may be gone."""
        dataset = Cache.of(data, described).find(described["fingerprint"])
        return cls._of_prepared(data, trial, dataset) if dataset else None

    @classmethod
    def find_again(cls, data: ConfigDict, trial: int, described: Mapping[str, Any]) -> "Task":
        """Returns a stored run's task from the files. Raises unless they are those that it `described`."""
        cure = "--config.data.root=FOLDER"
        if not Path(data.root).exists():
            raise UserError(f"The run's data is not at {data.root}. Say where it is: {cure}.")
        collection = find_collection(data.name, data.root, trial, Options.of(data))
        introduce(collection)
        dataset = Cache.of(data, described).prepare(collection)
        if differences := data_differences(described, dataset.describe()):
            raise UserError(
                f"{data.root or 'The data found'} is not the run's data:{indented(differences)}\n"
                f"Say where that is: {cure}. To score new images, use --data."
            )
        return cls._of_prepared(data, trial, dataset)

    @classmethod
    def _of_prepared(cls, data: ConfigDict, trial: int, dataset: Dataset) -> "Task":
        return cls(data, trial, dataset.domains, find_targets(data.test_domains, dataset.domains), lambda: dataset)

    def holding_out(self, domain: int) -> "Task":
        """Returns the task on the same data whose only target is this domain."""
        return dataclasses.replace(self, targets=[domain], prepare=lambda: self.dataset)

    @property
    def num_sources(self) -> int:
        """Counts the domains that are trained on."""
        validating = 1 if official_metric(self.data.name) else 0
        return len(self.domains) - len(self.targets) - validating

    @functools.cached_property
    def dataset(self) -> Dataset:
        """Prepares the data set, which has the groups that the data itself gives."""
        return self.prepare()

    @functools.cached_property
    def splits(self) -> Splits:
        """Splits the data into parts to train, validate and test on. Their data set also has the groups we found."""
        data = self.data
        if metric := official_metric(data.name):
            return official_split(self.dataset, metric)
        return split(self.dataset, self.targets, self.trial, data.group_pattern, data.holdout, uses_photo_rules(data))

    def findings(self) -> list[Finding]:
        """Checks the data and its split."""
        return check(self.splits, BENCHMARKS.get(self.data.name)) + left_out(self.account)


def _prepare(data: ConfigDict, collection: Collection, targets: Sequence[int]) -> Dataset:
    """Prepares deep pictures twice: the first time tells their levels, from which their scales are chosen."""
    dataset = Cache.of(data).prepare(collection)
    if not uses_photo_rules(data) or data.pixel_range:
        return dataset
    extents = {(site, row): extent for site, row in dataset.places if (extent := dataset.pictures[site][row].extent)}
    learned = [
        DeepPicture(site, dataset.labels[site][row], extent)
        for (site, row), extent in extents.items()
        if site not in targets and dataset.examples[site][row].split != names.TEST
    ]
    scales = choose_scales(learned)
    for scale in scales:
        unit = " Hounsfield units" if scale.in_hounsfield else ""
        console.note(f"Deep pictures share a scale from {scale.black:.6g} to {scale.white:.6g}{unit}.")
    if extents and not scales:
        console.note("Each deep picture is scaled by its own range. If the level is the signal, set data.pixel_range.")
    return Cache.of(data, {"scales": scales}).prepare(collection) if scales else dataset
