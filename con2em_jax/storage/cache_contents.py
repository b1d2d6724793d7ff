"""Lists what is ours in a cache, bounds it by age and by size, and clears it.

Ours is known by its place and its name, since a user's files may lie beside it. Nothing in use is deleted.
"""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.text import counted
from con2em_jax.runtime import console, locks, privacy
from con2em_jax.storage import cache_folders

# The areas of a data cache. When the form of one changes, its number rises and its old name becomes outdated.
PICTURES, FEATURES, ACTIVATIONS = "v2", "features-v2", "activations-v1"
TABLES, STAMPS = "tables", "stamps"  # within an area of pictures
PROGRAMS = "jax"  # in the cache's home, whatever the data cache

_SET_ASIDE = rf"((\.[0-9a-f]{{8}})?{re.escape(files.PARTIAL)})*"
_COPY = re.compile(r"[0-9a-f]{32}-\d[\w.+-]*")  # a hash, and how the files were decoded or which view it is
_STORE = re.compile(rf".+-\d+px-[0-9a-f]{{24}}(-[0-9a-f]{{8}})?{_SET_ASIDE}")  # an encoder, its size and its hashes
_LOCK = re.compile(r"[0-9a-f]{32}\.lock")
_STAMP = re.compile(rf"([0-9a-f]{{64}}|digits-\d+){_SET_ASIDE}")
_PROGRAM = re.compile(r"(.+-)?[0-9a-f]{32,}(-cache|-atime)?")
HOUR, DAY = 3600, 24 * 3600
MOST_DAYS = 30  # since the last use
SIZE_VARIABLE, DEFAULT_GB = "CON2EM_CACHE_GB", 20
_LAST_TIDIED = ".tidied"  # a file in each area, for its date


class CacheKind(StrEnum):
    """What an entry of the cache holds."""

    PICTURES = "pictures"
    TABLE = "table"  # of examples: the files' names, sites, labels, groups and splits
    FEATURES = "features"
    ACTIVATIONS = "activations"  # of an encoder's frozen stages
    UNFINISHED = "unfinished"  # still being made or deleted, or left so by a kill
    OUTDATED = "outdated"  # an earlier release's, whose copies hold the photos' metadata and are open to other users
    PROGRAMS = "programs"
    BOOKKEEPING = "bookkeeping"  # locks and stamps, which hold nothing but hashes


class CacheEntry(NamedTuple):
    """A folder of pictures or features, or a single file of another sort."""

    kind: CacheKind
    path: Path
    size: int  # in bytes
    last_use: float  # in seconds since the epoch
    is_folder: bool = False
    data: str = ""  # what a folder's label says


def entries(data_cache: Path) -> list[CacheEntry]:
    """Lists this user's entries in the data cache, and the compiled programs. The least recently used comes first."""
    pictures, activations = (privacy.area_of(data_cache, name) for name in (PICTURES, ACTIVATIONS))
    places = [
        (CacheKind.PICTURES, pictures, _COPY),
        (CacheKind.TABLE, pictures / TABLES, _COPY),
        (CacheKind.FEATURES, privacy.area_of(data_cache, FEATURES), _STORE),
        (CacheKind.ACTIVATIONS, activations, _COPY),
        (CacheKind.PROGRAMS, privacy.area_of(files.cache_home(), PROGRAMS), _PROGRAM),
        (CacheKind.BOOKKEEPING, pictures, _LOCK),
        (CacheKind.BOOKKEEPING, activations, _LOCK),
        (CacheKind.BOOKKEEPING, pictures / STAMPS, _STAMP),
        (CacheKind.OUTDATED, data_cache / "v1", _COPY),
        (CacheKind.OUTDATED, data_cache / "features-v1", _STORE),
        (CacheKind.OUTDATED, files.cache_home() / "steps", _PROGRAM),
    ]
    return sorted((entry for place in places for entry in _entries(*place)), key=lambda entry: entry.last_use)


def _entries(kind: CacheKind, folder: Path, pattern: re.Pattern[str]) -> Iterator[CacheEntry]:
    for path in folder.glob("*") if os.access(folder, os.R_OK | os.X_OK) else ():
        with contextlib.suppress(OSError):  # another process may be deleting it
            if pattern.fullmatch(path.name) and not (path.is_symlink() or privacy.belongs_to_another(path)):
                yield _entry(kind, path)


def _entry(kind: CacheKind, path: Path) -> CacheEntry:
    if not path.is_dir():
        status = path.stat()
        return CacheEntry(kind, path, status.st_size, last_use=max(status.st_atime, status.st_mtime))
    if kind != CacheKind.OUTDATED and path.suffix == files.PARTIAL:
        kind = CacheKind.UNFINISHED
    size = sum(Path(parent, name).lstat().st_size for parent, _, names in os.walk(path) for name in names)
    label = path / cache_folders.LABEL
    data = label.read_text(encoding="utf-8", errors="replace") if label.exists() else ""
    return CacheEntry(kind, path, size, cache_folders.last_use(path), is_folder=True, data=data)


def most_bytes() -> float:
    """Returns the size to which the cache is kept."""
    text = os.environ.get(SIZE_VARIABLE) or str(DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise UserError(f"{SIZE_VARIABLE} is {text!r}. Set it to the cache's size in gigabytes, such as {DEFAULT_GB}.")


def tidy_hourly(area: Path) -> None:
    """Tidies the data cache around this area, unless a process did within the hour. A sweep starts thousands."""
    record = area / _LAST_TIDIED
    with contextlib.suppress(OSError):  # a cache that can't be written must still serve
        if not record.exists() or time.time() - record.stat().st_mtime > HOUR:
            record.touch()
            tidy(area.parent)


def tidy(data_cache: Path) -> None:
    """Deletes what is outdated or old, and then the least recently used until the rest is within the size.

    What was used in the last hour stays, or the jobs of a sweep would delete each other's data between their turns.
    """
    deleted, found = [], entries(data_cache)
    excess = sum(entry.size for entry in found) - most_bytes()
    for entry in sorted(found, key=lambda entry: entry.kind != CacheKind.UNFINISHED):  # a kill's leftovers go first
        idle = time.time() - entry.last_use
        is_due = idle > MOST_DAYS * DAY or excess > 0 or entry.kind == CacheKind.UNFINISHED
        if (entry.kind == CacheKind.OUTDATED or (is_due and idle > HOUR)) and _delete(entry):
            excess -= entry.size
            deleted.append(entry)
    if num_folders := sum(entry.is_folder for entry in deleted):
        console.note(
            f"Deleted {counted(num_folders, 'old folder')} from the cache in {data_cache}."
            " What is needed is made again. `con2em cache` shows the rest."
        )


def clear(data_cache: Path) -> list[CacheEntry]:
    """Deletes all that is ours and not in use. Returns what it deleted."""
    return [entry for entry in entries(data_cache) if _delete(entry)]


def _delete(entry: CacheEntry) -> bool:
    """Deletes the entry unless it is in use. Returns whether it is gone."""
    try:
        if entry.is_folder:
            return cache_folders.delete_if_unused(entry.path)
        if entry.path.suffix == ".lock" and locks.is_held(entry.path):
            return False
        entry.path.unlink()
    except FileNotFoundError:  # another process was quicker
        return True
    except OSError as error:
        if entry.is_folder:
            console.warn(f"cannot delete {entry.path} from the cache ({error.strerror}).")
        return False
    return True
