"""Prepares a data set once, and finds the prepared copy afterwards.

The cache holds `<fingerprint>-<reading>/`, a tfds data set with an index, and `stamps/<stamp>`, which names the
fingerprint of files whose sizes and dates were seen before, so that unchanged data need not be read.
"""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.data.images.reading import Reading
from con2em_jax.data.pipeline.dataset import Dataset
from con2em_jax.data.pipeline.ingest import ingest
from con2em_jax.data.settings import cache_folder, reading_of
from con2em_jax.data.sources.collection import Collection, Item
from con2em_jax.runtime import locks
from con2em_jax.runtime.threads import count_workers, each


@dataclass(frozen=True)
class Cache:
    """The copies that were prepared under one reading. A fingerprint is of the files, so it is the same under all."""

    folder: Path
    reading: Reading
    workers: int

    @classmethod
    def of(cls, data: ConfigDict) -> "Cache":
        """From the `data.*` settings."""
        return cls(cache_folder(data.cache_dir) / "v1", reading_of(data), count_workers(data.workers))

    def find(self, fingerprint: str) -> Dataset | None:
        folder = self._home(fingerprint)
        return Dataset.open(folder, self.reading.rule) if fingerprint.isalnum() and folder.is_dir() else None

    def prepare(self, collection: Collection) -> Dataset:
        """The prepared copy of `collection`, made if need be. Any number of processes may ask at once."""
        files.refuse_pattern(self.folder, "data.cache_dir")
        stamp = self.folder / "stamps" / collection.stamp
        if stamp.is_file() and (dataset := self.find(stamp.read_text())):
            return dataset

        items = collection.items()
        fingerprint = self._fingerprint(collection.domains, items)
        home = self._home(fingerprint)
        with files.writing_to(self.folder):
            stamp.parent.mkdir(parents=True, exist_ok=True)
            with self._turn(fingerprint):
                if not home.is_dir():
                    with files.scratch_folder(home.with_name(home.name + files.PARTIAL)) as scratch:
                        ingest(collection, items, fingerprint, self.reading, scratch, self.workers).rename(home)
                files.write_atomically(stamp, fingerprint)
        return Dataset.open(home, self.reading.rule)

    def _turn(self, fingerprint: str) -> contextlib.AbstractContextManager:
        return locks.in_turn(self.folder / f"{fingerprint}.lock", "another run that is preparing the same data")

    def _home(self, fingerprint: str) -> Path:
        return self.folder / f"{fingerprint}-{self.reading.name}"

    def _fingerprint(self, domains: Sequence[str], items: list[list[Item]]) -> str:
        digest = hashlib.sha256()
        for domain, members in zip(domains, items, strict=True):
            for item, content in zip(members, each(_hash, members, f"Reading {domain}", self.workers), strict=True):
                digest.update(json.dumps([domain, item.path, item.label, item.group, content]).encode())
        return digest.hexdigest()[:32]


def _hash(item: Item) -> str:
    digest = hashlib.sha256()
    try:
        with item.open() as file:
            while piece := file.read(2**20):
                digest.update(piece)
    except OSError:  # it will be named as unreadable
        return ""
    return digest.hexdigest()
