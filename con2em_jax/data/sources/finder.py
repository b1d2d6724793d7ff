"""Finds the file that a cell of a label file means."""

import filecmp
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from con2em_jax.base.errors import UserError
from con2em_jax.data.sources.folders import Files, Parts
from con2em_jax.data.sources.names import composed, gathered, split_within
from con2em_jax.data.sources.options import Options

# A label file in a folder of such a name lists the images beside that folder.
SIDE_FOLDERS = {"annotations", "image_list", "labels", "lists", "meta", "metadata", "splits"}
_UPLOAD = re.compile(r"^[0-9a-f]{8}-")
_WINDOWS_ROOT = re.compile(r"[a-zA-Z]:/|//")
_ELSEWHERE = re.compile(r"/|\.\./|\w+:/")  # a path from another machine or folder, or a URL


class _Image(NamedTuple):
    folders: Parts  # from the root, case-folded
    file: str


class Finder:
    """Finds files for the label files in or beneath `root`. `images` lists those there, and is called if need be."""

    def __init__(self, root: Path, images: Callable[[], Files], options: Options) -> None:
        self._root, self._images, self._is_latest = root, images, options.is_latest
        self._typed_as: dict[str, str] = {}  # by file, for the paths of another machine
        self._listing = functools.cache(_by_folded_name)

    def as_typed(self, typed: str, folder: str) -> list[str]:
        """Finds a path as Windows or macOS would: with either slash, in any letter case, with accents in any form."""
        slashed = typed.replace("\\", "/")
        if _WINDOWS_ROOT.match(slashed):  # the folder was copied from there, so some tail of the path starts here
            parts = slashed.split("/")
            candidates = ["/".join(parts[start:]) for start in range(1, len(parts)) if parts[start]]
        else:
            candidates = [slashed.replace("~", str(Path.home()), 1) if slashed.startswith("~/") else slashed, typed]
        for candidate in candidates:
            file = os.path.normpath(os.path.join(folder, candidate))  # noqa: PTH118, as pathlib is slow for millions
            if found := [file for file in self._spelt_alike(file) if not os.path.isdir(file)]:  # noqa: PTH112
                return found
        return []

    def by_name(self, typed: str, folder: str, hints: Sequence[str]) -> list[str]:
        """Finds a name that lacks its suffix or its first folders, or has those of another machine.

        An image beneath the label file's `folder` is preferred. Among files of one name, a folder that is named as one
        of the `hints` decides.
        """
        slashed = typed.replace("\\", "/")
        *above, name = [_fold(part) for part in slashed.split("/") if part not in ("", ".")] or [""]
        named = self._by_name.get(name, [])
        parent = os.path.normpath(os.path.join(folder, os.path.dirname(slashed)))  # noqa: PTH118, PTH120
        if above and os.path.isdir(parent):  # noqa: PTH112
            # The row has the right folder, so a file elsewhere is another one.
            found = [image for image in named if os.path.dirname(image.file) == parent]  # noqa: PTH120
        else:
            found = [image for image in named if _ends_with(image.folders, above)]
            found = found or self._from_elsewhere(named, above, bool(_ELSEWHERE.match(slashed)))

        if self._is_latest and _ELSEWHERE.match(slashed):
            found = found or self._by_tail(above, name)
            if len(found) == 1 and (other := self._typed_as.setdefault(found[0].file, slashed)) != slashed:
                raise UserError(f"{other} and {typed} would both be {self.shown(found[0].file)}. Make them relative.")

        if not (self._is_latest and Path(folder).name.casefold() in SIDE_FOLDERS):
            found = [image for image in found if image.file.startswith(f"{folder}/")] or found
        for hint in map(_fold, hints if len(found) > 1 else ()):
            found = [image for image in found if hint in image.folders] or found
            if split := split_within(hint)[0]:
                found = [
                    image for image in found if split in (split_within(each)[0] for each in image.folders)
                ] or found
        files = [image.file for image in found]
        return files[:1] if all(_is_copy(files[0], other) for other in files[1:]) else files

    def shown(self, file: str) -> str:
        """Returns a file's path as messages show it."""
        return composed(file.removeprefix(f"{self._root}/"))

    def _from_elsewhere(self, named: list[_Image], above: list[str], is_foreign: bool) -> list[_Image]:
        """Keeps the files whose whole path from the root ends the typed one, as in /content/photos/cat/1.jpg."""
        root = () if is_foreign else (_fold(self._root.name),)
        found = [image for image in named if _ends_with(above, (*root, *image.folders))]
        deepest = max((len(image.folders) for image in found), default=0)
        return [image for image in found if len(image.folders) == deepest]

    def _by_tail(self, above: list[str], name: str) -> list[_Image]:
        """Finds the files that share a path's last folders, if none here has the name of its next one.

        Label Studio puts a prefix before the name of an upload, and escapes it as in a URL.
        """
        bare = _fold(unquote(_UPLOAD.sub("", name)))
        found = []
        for image in self._by_name.get(name) or self._by_name.get(bare, []):
            shared = max(
                count for count in range(len(above) + 1) if _ends_with(image.folders, above[len(above) - count :])
            )
            if self._folder_names.isdisjoint(above[-shared - 1 : len(above) - shared]):
                found.append((shared, image))
        return [image for shared, image in found if shared == max(found)[0]]

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        return {name for images in self._by_name.values() for image in images for name in image.folders}

    @functools.cached_property
    def _by_name(self) -> dict[str, list[_Image]]:
        """Lists each image under its name, with and without the suffix."""
        by_name: dict[str, list[_Image]] = {}
        for parts, file in self._images().items():
            *above, name = map(_fold, parts)
            for key in (name, name.rpartition(".")[0]):
                by_name.setdefault(key, []).append(_Image(tuple(above), file))
        return by_name

    def _spelt_alike(self, path: str) -> list[str]:
        lacking = []
        while not os.path.lexists(path):
            path, name = os.path.split(path)
            if not path or not name:
                return []
            lacking.append(name)
        found = [path]
        for name in reversed(lacking):
            found = [file for folder in found for file in self._listing(folder).get(_fold(name), [])]
        return found


def _by_folded_name(folder: str) -> dict[str, list[str]]:
    return gathered(map(str, sorted(Path(folder).glob("*"))), lambda file: _fold(Path(file).name))


def _fold(name: str) -> str:
    return composed(name).casefold()


def _ends_with(whole: Sequence[str], tail: Sequence[str]) -> bool:
    return len(tail) <= len(whole) and tuple(whole[len(whole) - len(tail) :]) == tuple(tail)


def _is_copy(first: str, second: str) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False
