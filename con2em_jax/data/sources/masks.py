"""Tells masks from pictures. A mask has a few flat levels, and shadows a picture of its name and size."""

import contextlib
import re
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image

from con2em_jax.data.sources.folders import Files, Parts
from con2em_jax.data.sources.names import gathered

_WORDS = re.compile(
    r"(?<![a-z])(masks?|seg|segs|segmentations?|segmentationclass|segmentationobject|gt|ground.?truths?|annotations?"
    r"|annot?|labels?|trimaps?|outlines?|contours?|mattes?)(?![a-z])"
)
_ENDING = re.compile(r"[ _.-]+[a-z]+(?:[ _-]?\d{1,2})?$")  # such as _mask, or _mask_2
_SAMPLE = 8  # of the files of one kind, which are opened to judge them all
_LEVELS, _FLAT_SHARE = 8, 0.97  # a mask has this share of its pixels in so many colours
_SIDE = 64


class Masks(NamedTuple):
    """The files that are no pictures, and those that may not be."""

    sure: list[Parts]
    doubtful: list[Parts]  # they shadow pictures of another folder, but may be drawings of those


def find(images: Files) -> Masks:
    """Judges each kind of file by a sample, so that it opens few."""
    stems = {parts: PurePosixPath(parts[-1]).stem.casefold() for parts in images}
    by_stem, found = gathered(images, stems.__getitem__), Masks([], [])

    def kind_of(parts: Parts) -> tuple[str, ...]:
        ending = _ENDING.search(stems[parts])
        extends = ending[0] if ending and stems[parts][: ending.start()] in by_stem else ""
        said = _WORDS.findall("/".join(parts).casefold())
        return re.sub(r"\d+", "", "/".join([*parts[:-1], extends])), PurePosixPath(parts[-1]).suffix.lower(), *said

    def namesakes(parts: Parts) -> set[Parts]:
        return {*by_stem[stems[parts]], *by_stem.get(_ENDING.sub("", stems[parts]), [])} - {parts}

    def shadowed(mask: Parts) -> Parts | None:
        """Returns a picture of the mask's name and size that is not flat itself. The nearest is tried first."""
        twins = sorted(namesakes(mask), key=lambda twin: (-len({*twin[:-1]} & {*mask[:-1]}), twin))[:_SAMPLE]
        size = _look(images[mask]).size
        return next((twin for twin in twins if _look(images[twin]) == (size, False)), None)

    for (_, _, *words), files in gathered(images, kind_of).items():
        sample = files[:: max(len(files) // _SAMPLE, 1)][:_SAMPLE]
        if not (any(map(namesakes, sample)) and all(_look(images[each]).is_flat for each in sample)):
            continue
        twins = [shadowed(each) for each in sample]
        is_beside = all(twin and twin[:-1] == each[:-1] for twin, each in zip(twins, sample, strict=True))
        if (words and any(twins)) or is_beside:
            found.sure.extend(files)
        elif all(twins):
            found.doubtful.extend(files)
    return found


class _Look(NamedTuple):
    size: tuple[int, int] | None
    is_flat: bool


def _look(file: str) -> _Look:
    with contextlib.suppress(Exception), Image.open(file) as image:  # what can't be read is named later
        size, is_lossy = image.size, image.format == "JPEG"
        image.draft(None, (8 * _SIDE, 8 * _SIDE))
        small = image.resize((_SIDE, _SIDE), Image.Resampling.NEAREST)
        if is_lossy:  # which blurs a mask's two levels
            return _Look(size, np.mean(np.abs(np.asarray(small.convert("L")) - 127.5) > 110) >= _FLAT_SHARE)
        _, counts = np.unique(np.asarray(small).reshape(_SIDE**2, -1), axis=0, return_counts=True)
        return _Look(size, np.sort(counts)[-_LEVELS:].sum() >= _FLAT_SHARE * _SIDE**2)
    return _Look(None, False)
