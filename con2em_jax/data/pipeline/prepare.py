"""Prepares a data set once, and finds the prepared copy afterwards.

The cache holds `<fingerprint>-<reading>/`, a tfds data set with an index, and `stamps/<stamp>`, which names the
fingerprint of files whose sizes and dates were seen before, so that unchanged data need not be read.
"""

import contextlib
import hashlib
import json
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.text import counted, some
from con2em_jax.data.images.reading import Reading
from con2em_jax.data.pipeline import checksums
from con2em_jax.data.pipeline.dataset import Dataset
from con2em_jax.data.pipeline.ingest import ingest
from con2em_jax.data.settings import cache_folder, reading_of
from con2em_jax.data.sources.collection import Collection, Item, Packed
from con2em_jax.runtime import console, locks, privacy
from con2em_jax.runtime.threads import count_workers, each
from con2em_jax.storage import cache_bound, cache_use
from con2em_jax.storage.cache_contents import PICTURES, STAMPS


@dataclass(frozen=True)
class Cache:
    """The copies that were prepared under one reading. A fingerprint is of the files, so it is the same under all."""

    folder: Path
    reading: Reading
    workers: int

    @classmethod
    def of(cls, data: ConfigDict) -> "Cache":
        """From the `data.*` settings."""
        folder = privacy.area_of(cache_folder(data.cache_dir), PICTURES)
        return cls(folder, reading_of(data), count_workers(data.workers))

    def find(self, fingerprint: str) -> Dataset | None:
        """The copy of that data, if it is there and sound. It is not deleted while the `Dataset` is in use."""
        if not fingerprint.isalnum():
            return None
        home = self._home(fingerprint)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(cache_use.using(home))
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                return None
            if not checksums.are_right(home):
                return None
            dataset = self._open(home, stack)
        cache_bound.tidy_hourly(self.folder)
        return dataset

    def prepare(self, collection: Collection) -> Dataset:
        """The prepared copy of `collection`, made if need be. Any number of processes may ask at once."""
        files.refuse_pattern(self.folder, "data.cache_dir")
        with files.writing_to(self.folder):
            privacy.make_private(self.folder)
        stamp = self.folder / STAMPS / collection.stamp
        with contextlib.suppress(OSError):  # there is no stamp
            if dataset := self.find(stamp.read_text(errors="replace")):
                return dataset

        items = collection.items()
        fingerprint = self._fingerprint(collection.domains, items)
        with files.writing_to(self.folder):
            privacy.make_private(stamp.parent)
            with locks.in_turn(self.folder / f"{fingerprint}.lock", "another run that is preparing the same data"):
                dataset = self.find(fingerprint) or self._make(collection, items, fingerprint)
                files.write_atomically(stamp, fingerprint)
        return dataset

    def _make(self, collection: Collection, items: list[list[Item]], fingerprint: str) -> Dataset:
        """The caller holds this fingerprint's lock."""
        home, label = self._home(fingerprint), _label(collection.domains, items)
        if home.exists():
            console.note(f"The prepared copy in {home} is damaged, so it is made again.")
            cache_use.delete(home)
        with contextlib.ExitStack() as stack:
            with files.scratch_folder(home.with_name(home.name + files.PARTIAL)) as scratch:
                privacy.close(scratch)
                cache_use.write_label(scratch, label)
                stack.enter_context(cache_use.using(scratch))
                cache_bound.tidy(self.folder.parent)  # first, so that a disk which the cache has filled gets room
                made = ingest(collection, items, fingerprint, self.reading, scratch, self.workers)
                privacy.close(made)
                checksums.write(made)
                (scratch / cache_use.LABEL).rename(made / cache_use.LABEL)  # and with it our lock
                made.rename(home)
            stack.enter_context(cache_use.using(home))
            dataset = self._open(home, stack)
        cache_bound.tidy(self.folder.parent)
        return dataset

    def _open(self, home: Path, holds: contextlib.ExitStack) -> Dataset:
        """Keeps the `holds` on the folder for as long as the records live, which variants of a `Dataset` share."""
        dataset = Dataset.open(home, self.reading.rule)
        weakref.finalize(dataset.records[0], holds.pop_all().close)
        return dataset

    def _home(self, fingerprint: str) -> Path:
        return self.folder / f"{fingerprint}-{self.reading.name}"

    def _fingerprint(self, domains: Sequence[str], items: list[list[Item]]) -> str:
        digest = hashlib.sha256()
        for domain, members in zip(domains, items, strict=True):
            for item, content in zip(members, each(_hash, members, f"Reading {domain}", self.workers), strict=True):
                digest.update(json.dumps([domain, item.path, item.label, item.group, content]).encode())
        return digest.hexdigest()[:32]


def _label(domains: Sequence[str], items: list[list[Item]]) -> str:
    """Says where the pictures came from, or for generated ones their domains."""
    contents = [item.content for members in items for item in members]
    sources = {content.file if isinstance(content, Packed) else content for content in contents}
    folders = {Path(source).absolute().parent for source in sources if isinstance(source, str)}
    return f"{os.path.commonpath(folders) if folders else some(domains)} ({counted(len(contents), 'file')})"


def _hash(item: Item) -> str:
    digest = hashlib.sha256()
    try:
        with item.open() as file:
            while piece := file.read(2**20):
                digest.update(piece)
    except OSError:  # it will be named as unreadable
        return ""
    return digest.hexdigest()
