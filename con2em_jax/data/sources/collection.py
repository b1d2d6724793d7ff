"""Labelled images in domains, as found and before they are prepared."""

import collections
import hashlib
import io
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

MAX_FILE_BYTES = 10**9
# Where the data's own split counts, an item's group is its split, this mark, and then its real group. So the split is
# in the fingerprint and in the prepared copy.
SPLIT_MARK = "\x1e"


@dataclass(frozen=True)
class Packed:
    """An image that shares its file with others. `key` tells it from the other images of its record."""

    file: str
    read: Callable[[], bytes] = field(repr=False)
    key: str


class Item(NamedTuple):
    path: str  # as messages name it, such as "photo/dog/001.jpg"
    label: str
    content: str | bytes | Packed  # the file, or the encoded image itself
    group: str = ""

    def open(self) -> IO[bytes]:
        if isinstance(self.content, Packed):
            return io.BytesIO(self.content.read())
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else open_file(Path(self.content))


def open_file(path: Path) -> IO[bytes]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would hang
        raise OSError("not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise OSError(f"larger than the limit of {MAX_FILE_BYTES / 1e9:g} GB; save a smaller copy")
    return path.open("rb")


@dataclass
class Account:
    """How a user's files were understood.

    Attributes:
      source: such as "the folders site/class".
      left_out: the cases of each kind. `checks.listing` has the words for the kinds.
      others: the number of files that are no images, by suffix.
      notes: sentences on what was taken for granted.
    """

    source: str = ""
    left_out: dict[str, list[str]] = field(default_factory=dict)
    others: collections.Counter[str] = field(default_factory=collections.Counter)
    notes: list[str] = field(default_factory=list)

    def leave_out(self, kind: str, cases: Iterable[str]) -> None:
        for case in cases:
            self.left_out.setdefault(kind, []).append(case)


class Collection(NamedTuple):
    """What a quick look tells of a data set, and a way to get the rest."""

    domains: tuple[str, ...]  # in index order
    stamp: str  # cheap to compute, and changes whenever the content may have
    items: Callable[[], list[list[Item]]]  # for each domain, in the protocol's order
    generated: bool = False  # drawn by us, so there is no camera whose shots could repeat
    account: Account | None = None
    as_torchvision: bool = False  # whether classes and files are in the order of its ImageFolder, as in DomainBed

    def classes(self, items: list[list[Item]]) -> dict[str, list[str]]:
        """The `spellings` of the classes of its `items`, in index order."""
        found = spellings(item.label for members in items for item in members)
        return dict(sorted(found.items(), key=lambda entry: entry[1][0])) if self.as_torchvision else found


def of_files(
    found: Mapping[str, Iterable[Item]],
    account: Account | None,
    domains: Sequence[str] | None = None,
    as_torchvision: bool = False,
) -> Collection:
    """Domains are sorted by code point. Within one, files are ordered by class, then by name."""
    domains = tuple(domains or sorted(found))
    order: Callable[[Item], Any] = _torchvisions_order if as_torchvision else _order
    items = [sorted(found[domain], key=order) for domain in domains]
    stamp = hashlib.sha256()
    for domain, members in zip(domains, items, strict=True):
        for item in members:
            stamp.update(repr((domain, *item, _status(item))).encode())
    return Collection(domains, stamp.hexdigest(), lambda: items, account=account, as_torchvision=as_torchvision)


def spellings(names: Iterable[str]) -> dict[str, list[str]]:
    """The spellings of each case-folded name, commonest first. "dog" and "Dog" are one name."""
    found: dict[str, list[str]] = {}
    for name, _ in collections.Counter(names).most_common():
        found.setdefault(name.casefold(), []).append(name)
    return dict(sorted(found.items()))


def _order(item: Item) -> tuple[str, str, str]:
    within_class = f"/{item.path}".split(f"/{item.label}/", 1)[-1]
    return item.label.casefold(), within_class, item.path


def _torchvisions_order(item: Item) -> tuple[str, str, str]:
    """All by code point, and a folder's own files before those of its subfolders."""
    folder, _, name = item.path.rpartition("/")
    return item.label, folder, name


def _status(item: Item) -> tuple[int, ...]:
    """What changes when a file does. The change time also catches a copy that keeps size and date."""
    try:
        status = Path(item.content.file if isinstance(item.content, Packed) else str(item.content)).stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
