"""What one round of `adapt` takes over from the rounds before it, and which folders it may replace."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from con2em_jax.base.errors import UserError
from con2em_jax.base.text import printable
from con2em_jax.inference.solved import Adapted, Origin
from con2em_jax.runtime import console
from con2em_jax.sites import sheets
from con2em_jax.sites.labels import REQUEST, LabelReader

_SAMPLE = 200  # of a site's pictures, by which it is recognised


class Round(NamedTuple):
    """An earlier round at this site, and the folder that holds it."""

    folder: Path
    record: Adapted


def sample_of(digests: Collection[str]) -> list[str]:
    return sorted(set(digests))[:_SAMPLE]


def is_same_site(record: Adapted, root: Path, digests: Collection[str]) -> bool:
    """Whether the pictures in `root` are those of the record, though some may have come or gone, or all have moved."""
    still_there = len(set(record.pictures).intersection(digests))
    if record.images == str(root):
        return still_there > 0 or not record.pictures
    return still_there > len(record.pictures) / 2


def round_to_replace(folder: Path, fit: Origin, root: Path, digests: Collection[str]) -> Round:
    """The round in `folder`. Raises unless it adapted the same fit to the same site."""
    origin = Origin.read(folder)
    record, cure = Adapted(**origin.adapted or {}), "It was left alone. Choose another --out."
    if not is_same_site(record, root, digests):
        raise UserError(f"{folder} holds a model for other pictures, from {printable(record.images)}. {cure}")
    if record.fit and fit.source:
        is_same_fit = record.fit == fit.source
    else:  # older models name no source, and an export names no photos
        is_same_fit = len({origin.config.data.root, fit.config.data.root} - {""}) < 2
    if not is_same_fit:
        raise UserError(f"{folder} holds a model that was adapted from another fit. {cure}")
    return Round(folder, record)


def gather_labels(reader: LabelReader, earlier: Sequence[Round], given: Sequence[Path]) -> dict[str, str]:
    """The class names by digest, with "" for a picture that was passed over. A later source corrects an earlier one.

    They come from the sheets in the earlier rounds' folders, from what those rounds remember, and from those `given`.
    """
    known = {digest: name for _, record in earlier for digest, name in record.labels.items()}
    for sheet in given:
        if not (labels := reader.read(sheet)):
            raise UserError(f"{sheet} has no labels. Write each picture's class into the column `label`.")
        known = labels | known | {digest: name for digest, name in labels.items() if name}
    lying_there = {sheet.resolve(): None for folder, _ in earlier for sheet in sheets.existing(folder, REQUEST)}
    for sheet in lying_there:
        if sheet not in map(Path.resolve, given):
            known = _with_unnamed_sheet(reader, sheet, known)
    return known


def _with_unnamed_sheet(reader: LabelReader, sheet: Path, known: Mapping[str, str]) -> dict[str, str]:
    """A sheet that the command did not name may be half done or out of date, so it only adds to what is `known`."""
    try:
        labels = reader.read(sheet)
    except UserError as error:
        console.warn(f"{sheet} is not used. {error}")
        return dict(known)
    if any(name and known.get(digest, "") not in ("", name) for digest, name in labels.items()):
        console.warn(f"{sheet} contradicts labels that were given with --labels. To correct those, give it too.")
    return {digest: known.get(digest) or labels.get(digest, "") for digest in {**labels, **known}}
