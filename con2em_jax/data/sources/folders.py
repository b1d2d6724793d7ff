"""Lists the files beneath a folder."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from con2em_jax.base.errors import UserError
from con2em_jax.base.text import counted, some
from con2em_jax.data.images.formats import is_dicom
from con2em_jax.data.sources.examples import open_file
from con2em_jax.data.sources.names import composed
from con2em_jax.runtime import console

PHOTO_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
IMAGE_SUFFIXES = (*PHOTO_SUFFIXES, ".dcm", ".dicom")
# What is hidden, and where drives keep deleted files, snapshots and thumbnails.
_OF_THE_SYSTEM = re.compile(
    r"\..*|__MACOSX|@eaDir|[@#$]recycle(\.bin)?|RECYCLER|#snapshot|System Volume Information|lost\+found|FOUND\.\d{3}",
    re.IGNORECASE | re.DOTALL,
)

Parts = tuple[str, ...]  # of a relative path
Files = dict[Parts, str]  # where each file really is


class Tree(NamedTuple):
    """The files beneath a folder."""

    root: Path
    images: Files
    others: Files


def list_tree(root: Path, suffixes: tuple[str, ...], finds_dicom: bool = False) -> Tree:
    """Lists the files beneath `root`. Those with one of the `suffixes` are images, and on request any DICOM file."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give a folder of images, or a label file that lists them.")
    tree = Tree(root, {}, {})
    for parts, file in console.progress(all_files(root), f"Listing {root.name}", unit="file"):
        is_image = file.lower().endswith(suffixes) or (finds_dicom and is_bare_dicom(file))
        (tree.images if is_image else tree.others)[parts] = file
    return tree


def subfolders(folder: Path) -> list[Path]:
    """Lists the folders in a folder, without the hidden ones."""
    return [Path(entry.path) for entry in _entries(folder) if _is_folder(entry)]


def is_image_name(name: str) -> bool:
    """Tells whether a file's name ends as an image's does."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_bare_dicom(file: str) -> bool:
    """Tells whether a file without a usual suffix is a DICOM picture, as scanners name theirs. DICOMDIR is an index."""
    path = Path(file)
    if not re.fullmatch(r"(\.\d+|\.ima|\.dic)?", path.suffix.lower()) or path.name.upper() == "DICOMDIR":
        return False
    with contextlib.suppress(OSError), open_file(path) as opened:
        return is_dicom(opened.read(132))
    return False


def walk(root: Path, skip: Callable[[UserError], None], others: Counter[str]) -> Iterator[str]:
    """Yields every image file beneath `root` as it is found, and counts the rest by suffix in `others`."""
    for parts, file in all_files(root, skip):
        if is_image_name(file) or is_bare_dicom(file):
            yield file
        else:
            others.update(count_kinds([parts]))


def count_kinds(files: Iterable[Parts]) -> Counter[str]:
    """Counts files by their suffix."""
    return Counter(Path(parts[-1]).suffix.lower() or "without a suffix" for parts in files)


def name_kinds(others: Counter[str]) -> str:
    """Puts counts by suffix into words, such as "3 files of other kinds (2 .txt, 1 .mov)"."""
    kinds = some([f"{count:,} {kind}" for kind, count in others.most_common()])
    return f"{counted(others.total(), 'file')} of other kinds ({kinds})"


def all_files(root: Path, skip: Callable[[UserError], None] | None = None) -> Iterator[tuple[Parts, str]]:
    """Yields every file beneath `root`, with the parts of its relative path. Follows links, but not in a loop.

    A folder that can't be listed is an error, unless there is a `skip` to hear of it.
    """

    def entries(folder: str | Path) -> Iterator[os.DirEntry]:
        try:
            return iter(_entries(folder))
        except UserError as error:
            if skip is None:
                raise
            skip(error)
            return iter(())

    # Folders can nest deeper than Python can recurse.
    opened: list[tuple[Parts, str | Path, Iterator[os.DirEntry]]] = [((), root, entries(root))]
    while opened:
        parts, _, unvisited = opened[-1]
        entry = next(unvisited, None)
        if entry is None:
            opened.pop()
        elif not _is_folder(entry):
            yield (*parts, composed(entry.name)), entry.path
        elif not (entry.is_symlink() and _leads_up(entry.path, [folder for _, folder, _ in opened])):
            opened.append(((*parts, composed(entry.name)), entry.path, entries(entry.path)))


def _leads_up(link: str, above: list[str | Path]) -> bool:
    target = Path(link).resolve()
    return any(Path(folder).resolve().is_relative_to(target) for folder in above)


def _entries(folder: str | Path) -> list[os.DirEntry]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away.") from error
    return [entry for entry in entries if not _OF_THE_SYSTEM.fullmatch(entry.name)]


def _is_folder(entry: os.DirEntry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
