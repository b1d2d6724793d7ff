"""Prepares a data set once, and finds the prepared copy afterwards.

The cache holds `<fingerprint>/`, a tfds data set with an index, and `stamps/<stamp>`, which names the fingerprint of
files whose sizes and dates were seen before, so that unchanged data need not be read.
"""

import collections
import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import filelock

from con2em_jax import console, files
from con2em_jax.data import builder, digits, folders
from con2em_jax.data.collection import Collection, Item
from con2em_jax.data.dataset import INDEX, Dataset
from con2em_jax.data.images import decode
from con2em_jax.errors import UserError

T = TypeVar("T")


def find_collection(name: str, root: str) -> Collection:
    return digits.rotated_digits() if name == "digits" else folders.scan(Path(root))


def find_prepared(fingerprint: str, cache_dir: str) -> Dataset | None:
    folder = _cache(cache_dir) / fingerprint
    return Dataset.open(folder) if fingerprint.isalnum() and folder.is_dir() else None


def prepare(collection: Collection, cache_dir: str, workers: int) -> Dataset:
    """The prepared copy of `collection`, made if need be. Any number of processes may ask at once."""
    cache = _cache(cache_dir)
    files.refuse_pattern(cache, "data.cache_dir")
    stamp = cache / "stamps" / collection.stamp
    if stamp.is_file() and (dataset := find_prepared(stamp.read_text(), cache_dir)):
        return dataset

    items = collection.items()
    fingerprint = _fingerprint(collection.domains, items, workers)
    with files.writing_to(cache):
        stamp.parent.mkdir(parents=True, exist_ok=True)
        with _locked(cache / f"{fingerprint}.lock"):
            if not (cache / fingerprint).is_dir():
                _build(collection.domains, items, cache / fingerprint, workers)
            files.write_atomically(stamp, fingerprint)
    return Dataset.open(cache / fingerprint)


def count_workers(setting: int) -> int:
    """The threads that decode images. By default one for each core of this process, up to 8."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return setting or min(cores, 8)


def _cache(cache_dir: str) -> Path:
    return (Path(cache_dir) if cache_dir else files.cache_home() / "data") / "v1"


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        console.note("Waiting for another run that is preparing the same data.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _fingerprint(domains: Sequence[str], items: list[list[Item]], workers: int) -> str:
    digest = hashlib.sha256()
    for domain, members in zip(domains, items, strict=True):
        hashes = _each(lambda item: hashlib.sha256(item.read()).hexdigest(), members, f"Reading {domain}", workers)
        for item, content in zip(members, hashes, strict=True):
            digest.update(json.dumps([domain, item.name, item.label, content]).encode())
    return digest.hexdigest()[:32]


def _build(domains: Sequence[str], items: list[list[Item]], folder: Path, workers: int) -> None:
    """Writes the readable images and their index, then moves the whole into place."""
    readable: list[list[Item]] = []
    unreadable: list[str] = []
    for domain, members in zip(domains, items, strict=True):
        verdicts = list(_each(_is_readable, members, f"Checking {domain}", workers))
        readable.append([item for item, good in zip(members, verdicts, strict=True) if good])
        unreadable += [f"{domain}/{item.name}" for item, good in zip(members, verdicts, strict=True) if not good]
        if len(readable[-1]) < 2:
            raise UserError(
                f"Domain {domain!r} has {len(readable[-1])} readable of {len(members)} images, and a split needs two."
                " Add images, or move the domain away."
            )

    # "dog" and "Dog" are one class, under its commonest spelling.
    spellings = collections.Counter(item.label for members in readable for item in members)
    classes = dict(sorted({name.casefold(): name for name, _ in reversed(spellings.most_common())}.items()))
    ids = {folded: index for index, folded in enumerate(classes)}

    def examples(domain: str, members: list[Item]) -> Iterator[dict[str, Any]]:
        for item in console.progress(members, f"Storing {domain}", unit="image"):
            yield {"image": item.read(), "label": ids[item.label.casefold()]}

    index = {
        "fingerprint": folder.name,
        "domains": domains,
        "classes": list(classes.values()),
        "names": [[item.name for item in members] for members in readable],
        "labels": [[ids[item.label.casefold()] for item in members] for members in readable],
        "unreadable": unreadable,
    }
    partial = folder.with_name(folder.name + files.PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed
    try:
        made = builder.write(list(map(examples, domains, readable)), len(classes), partial)
        files.write_atomically(made / INDEX, json.dumps(index))
        made.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_readable(item: Item) -> bool:
    try:
        decode(item.read())
    except Exception:  # Pillow's decoders raise errors of many kinds
        return False
    return True


def _each(function: Callable[[Item], T], items: list[Item], description: str, workers: int) -> Iterator[T]:
    """Maps on threads, in order and with a progress bar."""
    with (
        ThreadPoolExecutor(workers) as pool,
        console.progress(None, description, total=len(items), unit="image") as bar,
    ):
        for start in range(0, len(items), 256):  # in pieces, so that a signal need not wait for all
            yield from pool.map(function, items[start : start + 256])
            bar.update(len(items[start : start + 256]))
