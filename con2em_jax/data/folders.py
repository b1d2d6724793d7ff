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

    entries = _unwrap(dict(_images(root, (), frozenset())))
    if not entries:
        raise UserError(f"Found no images in class folders beneath {root}. {_LAYOUT}")

    found: dict[str, list[Item]] = {}
    stamp = hashlib.sha256()
    for (domain, *name), entry in entries.items():
        found.setdefault(domain, []).append(Item("/".join(name), name[0], Path(entry.path)))
        stamp.update(repr((entry.path, domain, name, _status(entry))).encode())

    domains = tuple(sorted(found))
    items = [sorted(found[domain], key=lambda item: (item.label.casefold(), _file_name(item))) for domain in domains]
    return Collection(domains, stamp.hexdigest(), lambda: items)


def _unwrap(entries: dict[Parts, os.DirEntry]) -> dict[Parts, os.DirEntry]:
    """The entries by (domain, class, ..., file), without a lone folder above the domains or the classes."""
    entries = _in_class_folders(entries)
    while len({parts[0] for parts in entries}) == 1 and _is_deep(list(entries)):  # PACS/photo/dog/1.jpg
        entries = _in_class_folders({parts[1:]: entry for parts, entry in entries.items()})

    paths: dict[str, list[Parts]] = {}
    for parts in entries:
        paths.setdefault(parts[0], []).append(parts)
    folders = {domain: {parts[1] for parts in own} for domain, own in paths.items()}
    classes = {name for domain, own in paths.items() if not _is_deep(own) for name in folders[domain]}
    wrapped = [domain for domain in paths if not folders[domain] & classes]  # photo/images/dog/1.jpg
    for domain in wrapped:
        if len(folders[domain]) > 1:
            deepest = max(paths[domain], key=len)
            raise UserError(f"Cannot tell which folder of {'/'.join(deepest)} is the class. {_LAYOUT}")
    return _in_class_folders(
        {(parts[0], *parts[2:]) if parts[0] in wrapped else parts: entry for parts, entry in entries.items()}
    )


def _in_class_folders(entries: dict[Parts, os.DirEntry]) -> dict[Parts, os.DirEntry]:
    """An image above the class folders is a logo or a contact sheet."""
    return {parts: entry for parts, entry in entries.items() if len(parts) >= 3}


def _is_deep(paths: list[Parts]) -> bool:
    """Whether the images lie deeper than domain/class/image, a few strays aside."""
    return sum(len(parts) > 3 for parts in paths) > 0.9 * len(paths)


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
