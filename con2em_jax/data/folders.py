"""Finds the images of `root/domain/class/image`, without opening them."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from con2em_jax.data.collection import Collection, Item
from con2em_jax.errors import UserError

IMAGE_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_LAYOUT = "data.root must hold a folder for each domain, each with a folder for each class: ROOT/domain/class/image."

Parts = tuple[str, ...]  # of a relative path


def scan(root: Path) -> Collection:
    """Domains are sorted by code point. Within one, files are ordered by case-folded class name, then by file name."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. {_LAYOUT}")

    # An image above the class folders is a logo or a contact sheet.
    entries = [(parts, entry) for parts, entry in _images(root, (), frozenset()) if len(parts) >= 3]
    if not entries:
        raise UserError(f"Found no images in class folders beneath {root}. {_LAYOUT}")

    found: dict[str, list[Item]] = {}
    stamp = hashlib.sha256()
    for (domain, *name), (_, entry) in zip(_unwrap([parts for parts, _ in entries]), entries, strict=True):
        found.setdefault(domain, []).append(Item("/".join(name), name[0], Path(entry.path)))
        stamp.update(repr((entry.path, domain, name, _status(entry))).encode())

    domains = tuple(sorted(found))
    items = [sorted(found[domain], key=lambda item: (item.label.casefold(), _file_name(item))) for domain in domains]
    return Collection(domains, stamp.hexdigest(), lambda: items)


def _unwrap(paths: list[Parts]) -> list[Parts]:
    """Paths as (domain, class, ..., file), without a lone folder above the domains or above a domain's classes."""
    while len({parts[0] for parts in paths}) == 1 and min(map(len, paths)) > 3:  # PACS/photo/dog/1.jpg
        paths = [parts[1:] for parts in paths]

    folders: dict[str, set[str]] = {}
    for parts in paths:
        folders.setdefault(parts[0], set()).add(parts[1])
    deep = folders.keys() - {parts[0] for parts in paths if len(parts) == 3}  # no image lies right in a class folder
    classes = {name for domain in folders.keys() - deep for name in folders[domain]}
    wrapped = {domain for domain in deep if not folders[domain] & classes}  # photo/images/dog/1.jpg
    for domain in sorted(wrapped):
        if len(folders[domain]) > 1:
            example = "/".join(next(parts for parts in paths if parts[0] == domain))
            raise UserError(f"Cannot tell which folder of {example} is the class. {_LAYOUT}")
    return [(parts[0], *parts[2:]) if parts[0] in wrapped else parts for parts in paths]


def _images(folder: Path, parts: Parts, above: frozenset[Path]) -> Iterator[tuple[Parts, os.DirEntry]]:
    """Every image file beneath `folder`, with the parts of its relative path. Follows links, but not in a loop."""
    real = folder.resolve()
    if real in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        below = (*parts, unicodedata.normalize("NFC", entry.name))  # macOS decomposes accents
        if os.path.isdir(entry):  # noqa: PTH112, since `entry.is_dir` raises on a link to itself
            yield from _images(Path(entry.path), below, above | {real})
        elif Path(entry.name).suffix.lower() in IMAGE_SUFFIXES:
            yield below, entry


def _file_name(item: Item) -> str:
    return item.name.partition("/")[2]


def _status(entry: os.DirEntry) -> tuple[int, ...]:
    """What changes when a file does. The change time also catches a copy that keeps size and date."""
    try:
        status = entry.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
