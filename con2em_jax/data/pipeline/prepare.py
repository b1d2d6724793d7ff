"""Prepares a data set once, and finds it in the cache afterwards.

The cache keeps the table of examples apart from the pixels, so that a change to the table decodes nothing:

    <contents>-<reading>/            the pixels of a set of files, whatever they are named or labelled (see `pixels`)
    tables/<fingerprint>-<reading>/  a table of examples, with its near-duplicates and the name of its pixels' folder
    stamps/<stamp>                   the fingerprint of files with these sizes and dates, which spares reading them
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.text import counted, some
from con2em_jax.data.images import decoding, similarity
from con2em_jax.data.images.reading import Reading
from con2em_jax.data.pipeline import pixels
from con2em_jax.data.pipeline.dataset import Dataset
from con2em_jax.data.pipeline.pixels import PixelSet
from con2em_jax.data.settings import cache_folder, reading_of
from con2em_jax.data.sources.examples import Collection, Example
from con2em_jax.runtime import locks, privacy
from con2em_jax.runtime.threads import count_workers, each
from con2em_jax.storage import cache_folders
from con2em_jax.storage.cache_contents import PICTURES, STAMPS, TABLES, tidy, tidy_hourly

_INDEX = "index.json"


@dataclass(frozen=True)
class Cache:
    """The data sets that were prepared under one `reading`. A fingerprint is the same under every reading."""

    folder: Path
    reading: Reading
    workers: int

    @classmethod
    def of(cls, data: ConfigDict, described: Mapping[str, Any] | None = None) -> "Cache":
        """Returns the cache of the `data.*` settings, with the scales of the data that a run `described`."""
        folder = privacy.area_of(cache_folder(data.cache_dir), PICTURES)
        return cls(folder, reading_of(data, described), count_workers(data.workers))

    def find(self, fingerprint: str) -> Dataset | None:
        """Opens that data set, if it is there and sound. Its pixels are not deleted while it is in use."""
        table_folder = self._table_folder(fingerprint)
        if not fingerprint.isalnum() or not (hold := cache_folders.hold(table_folder)):
            return None
        with hold:
            table = json.loads((table_folder / _INDEX).read_bytes())
        stored = pixels.find(self.folder / table["pixels"], self.reading)
        tidy_hourly(self.folder)
        try:
            return self._join(table, stored) if stored else None
        except KeyError:  # the pixels were made again, by a decoder that refuses one of them
            return None

    def prepare(self, collection: Collection) -> Dataset:
        """Returns `collection` prepared, and makes what the cache lacks. Any number of processes may ask at once."""
        files.refuse_pattern(self.folder, "data.cache_dir")
        with files.writing_to(self.folder):
            privacy.make_private(self.folder)
        stamp = self.folder / STAMPS / collection.stamp
        with contextlib.suppress(OSError):  # there is no stamp
            if dataset := self.find(stamp.read_text(errors="replace")):
                return dataset

        examples, unopened = self._with_hashes(collection.examples())
        fingerprint = _fingerprint(examples)
        contents = _hash_of(sorted({example.content_hash for example in examples}))
        with files.writing_to(self.folder):
            privacy.make_private(self.folder / STAMPS)
            privacy.make_private(self.folder / TABLES)
            with locks.in_turn(self.folder / f"{contents}.lock", "another run that is preparing the same data"):
                dataset = self.find(fingerprint) or self._make(collection, examples, unopened, fingerprint, contents)
                files.write_atomically(stamp, fingerprint)
        return dataset

    def _with_hashes(self, examples: Sequence[Example]) -> tuple[list[Example], dict[str, str]]:
        """Fills in the content hashes. Also returns, by path, why each file that gets none could not be opened."""
        unopened = {}

        def with_hash(example: Example) -> Example:
            try:
                return example._replace(content_hash=pixels.content_hash(example))
            except OSError as error:
                unopened[example.path] = decoding.reason(error)
                return example

        return list(each(with_hash, examples, "Reading", self.workers)), unopened

    def _make(
        self, collection: Collection, examples: list[Example], unopened: dict[str, str], fingerprint: str, contents: str
    ) -> Dataset:
        """Stores the table, and its pixels unless another table has the same. The caller holds their lock."""
        label, pixel_folder = _label(collection.domains, examples), self.folder / f"{contents}-{self.reading.name}"
        by_hash = {example.content_hash: example for example in examples if example.content_hash}
        stored = pixels.find(pixel_folder, self.reading)
        stored = stored or pixels.make(pixel_folder, by_hash, self.reading, label, self.workers)

        readable, unreadable = _sort_out(collection.domains, examples, stored, unopened)
        thumbnails = [[stored.pictures[example.content_hash].thumbnail for example in site] for site in readable]
        has_bursts = not (collection.generated or self.reading.is_of_benchmark)  # which keep the protocol's split
        table = {
            "fingerprint": fingerprint,
            "pixels": pixel_folder.name,
            "spellings": collection.class_spellings(examples),
            "examples": [[example[:-1] for example in site] for site in readable],  # without their sources
            "lookalikes": [] if collection.generated else similarity.lookalikes_across(thumbnails),
            "site_lookalikes": [similarity.lookalikes(site) if has_bursts else [] for site in thumbnails],
            "unreadable": unreadable,
        }

        def write(draft: Path) -> None:
            files.write_atomically(draft / _INDEX, json.dumps(table))

        cache_folders.make(self._table_folder(fingerprint), label, write).close()
        tidy(self.folder.parent)
        return self._join(table, stored)

    def _join(self, table: Mapping[str, Any], stored: PixelSet) -> Dataset:
        examples = [[Example(*row) for row in site] for site in table["examples"]]
        return Dataset(
            table["fingerprint"],
            domains=[site[0].site for site in examples],
            spellings=table["spellings"],
            examples=examples,
            pictures=[[stored.pictures[example.content_hash] for example in site] for site in examples],
            lookalikes=[[(domain, row) for domain, row in members] for members in table["lookalikes"]],
            site_lookalikes=table["site_lookalikes"],
            unreadable=[(path, reason) for path, reason in table["unreadable"]],
            scales=self.reading.scales,
        )

    def _table_folder(self, fingerprint: str) -> Path:
        return self.folder / TABLES / f"{fingerprint}-{self.reading.name}"


def _sort_out(
    domains: Sequence[str], examples: Sequence[Example], stored: PixelSet, unopened: Mapping[str, str]
) -> tuple[list[list[Example]], list[tuple[str, str]]]:
    """Returns each domain's examples that have a picture, and the path of each other one with the reason."""
    readable: dict[str, list[Example]] = {domain: [] for domain in domains}
    unreadable: dict[str, list[tuple[str, str]]] = {domain: [] for domain in domains}
    for example in examples:
        if example.content_hash in stored.pictures:
            readable[example.site].append(example._replace(group=example.group.casefold()))
        else:
            reason = stored.unreadable[example.content_hash] if example.content_hash else unopened[example.path]
            unreadable[example.site].append((example.path, reason))
    for domain, cases in unreadable.items():
        if not readable[domain]:
            raise UserError(
                f"None of the {len(cases)} files of {domain!r} can be read, such as {': '.join(cases[-1])}."
                " Replace them, or move them away."
            )
    return list(readable.values()), [case for cases in unreadable.values() for case in cases]


def _fingerprint(examples: Iterable[Example]) -> str:
    """Hashes the table. Stored runs compare this hash, so the form of its rows must never change."""

    def as_text(example: Example) -> str:
        split_and_group = f"{example.split}\x1e{example.group}" if example.split else example.group
        return json.dumps([example.site, example.path, example.label, split_and_group, example.content_hash])

    return _hash_of(map(as_text, examples))


def _hash_of(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode())
    return digest.hexdigest()[:32]


def _label(domains: Sequence[str], examples: Sequence[Example]) -> str:
    """Says where the pictures came from, or for generated ones their domains."""
    folders = {Path(file).absolute().parent for file in {example.file for example in examples} if file}
    return f"{os.path.commonpath(folders) if folders else some(domains)} ({counted(len(examples), 'file')})"
