"""What one round of `adapt` takes over from the rounds before it, and which folders it may replace."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.base.text import printable
from con2em_jax.features.linear import Linear
from con2em_jax.inference.model import Catch, Model
from con2em_jax.runtime import console
from con2em_jax.sites import sheets
from con2em_jax.sites.labels import REQUEST, LabelReader
from con2em_jax.sites.new_site import NewSite
from con2em_jax.storage import models
from con2em_jax.storage.models import Origin, as_safetensors

_SAMPLE = 200  # of a site's pictures, by which it is recognised
_START = "unadapted.safetensors"  # the parts of the model that a round changes, as every round at a site finds them


class Record(NamedTuple):
    """What `adapt` remembers of a site, as `Origin.adapted`. A picture is known by the digest of its pixels."""

    images: str  # the site's folder or label file
    fit: str | None  # the `source` of the model that was adapted, if that was recorded
    pictures: Sequence[str]  # a sample, by which the site is recognised
    labelled: Sequence[str]  # the pictures whose labels the model has learned from, here or at an earlier site
    labels: Mapping[str, str]  # the class names that were given here, by picture
    shares: Mapping[str, float] | None  # as given, by class name
    asked: Mapping[str, str]  # the pictures that a `to_label.csv` has listed, by their paths there
    drawn: Sequence[str] = ()  # those among them that were drawn at random, which earlier releases did not do
    new_classes: Sequence[str] = ()  # that the labels have brought
    catch: Mapping[str, float] | None = None  # as given

    def is_of(self, site: NewSite) -> bool:
        """Tells whether a site has the recorded pictures, though some may have come or gone, or all have moved."""
        still_there = len(set(self.pictures).intersection(site.digests))
        if self.images == str(site.root):
            return still_there > 0 or not self.pictures
        return still_there > len(self.pictures) / 2


Rounds = dict[Path, Record]  # the earlier ones at this site, by the folder that holds each


def merged(earlier: Rounds) -> Record:
    """Returns what the earlier rounds remember together. A later one overrules those before it."""
    past = Record("", None, (), (), {}, None, {})
    for record in earlier.values():
        past = past._replace(
            labels={**past.labels, **record.labels},
            shares=record.shares or past.shares,
            asked={**past.asked, **record.asked},
            drawn=[*{*past.drawn, *record.drawn}],
            new_classes=[*past.new_classes, *record.new_classes],
            catch=record.catch or past.catch,
        )
    return past


def sample_of(digests: Collection[str]) -> list[str]:
    """Returns the digests by which a site will be recognised."""
    return sorted(set(digests))[:_SAMPLE]


def start_of(model: Model, origin: Origin, folder: Path, site: NewSite) -> tuple[Model, str | None, Rounds]:
    """Returns the model to adapt and its `source`, and the round in `folder` if that was at this site.

    Every round at a site starts from the same model, so that no label counts twice.
    """
    record = Record(**origin.adapted) if origin.adapted else None
    if not (record and record.is_of(site)):
        return model, origin.source, {}
    if kept := models.read_tensors(folder, models.read_index(folder), _START):
        correction = Linear(kept["kernel"], kept["bias"]) if "kernel" in kept else None
        if correction and not model.correction:  # format version 2 had changed the head itself, and kept the whole one
            correction = correction.plus(Linear(**model.network.variables["params"]["head"]).scaled(-1))
        cells = model.require_cells()._replace(means=kept["means"], class_means=kept["class_means"])
        classes = model.classes[: len(cells.class_means)]
        catch = None
        if "catch" in kept:
            label, recall, offset = kept["catch"].tolist()
            catch = Catch(classes[int(label)], recall, offset)
        temperature = float(kept.get("temperature", model.temperature))
        model = Model(classes, model.step, model.network, temperature, model.reading, cells, correction, catch)
    return model, record.fit, {folder: record}


def start_files(start: Model) -> dict[str, bytes]:
    """Returns the file from which `start_of` gets this model back."""
    cells = start.require_cells()
    kept = {"means": cells.means, "class_means": cells.class_means, "temperature": np.array(start.temperature)}
    if start.correction:
        kept |= start.correction._asdict()
    if start.catch:
        kept["catch"] = np.array([start.classes.index(start.catch.name), start.catch.recall, start.catch.offset])
    return {_START: as_safetensors(kept)}


def round_to_replace(folder: Path, replaced: Origin, fit: Origin, site: NewSite) -> Record:
    """Returns the round in `folder`, whose origin is `replaced`. Raises unless it adapted this fit to this site."""
    record, cure = Record(**replaced.adapted or {}), "It was left alone. Choose another --out."
    if not record.is_of(site):
        raise UserError(f"{folder} holds a model for other pictures, from {printable(record.images)}. {cure}")
    if record.fit and fit.source:
        is_same_fit = record.fit == fit.source
    else:  # older models name no source, and an export names no photos
        is_same_fit = len({replaced.config.data.root, fit.config.data.root} - {""}) < 2
    if not is_same_fit:
        raise UserError(f"{folder} holds a model that was adapted from another fit. {cure}")
    return record


def gather_labels(reader: LabelReader, earlier: Rounds, given: Sequence[Path]) -> dict[str, str]:
    """Returns the class names by digest, with "" for a picture that was passed over.

    They come from the sheets in the earlier rounds' folders, from what those rounds remember, from the site's own
    label file, and from the sheets that were `given`. Each of these sources corrects those before it.
    """
    known = {digest: name for record in earlier.values() for digest, name in record.labels.items()} | reader.listed()
    for sheet in given:
        if not (labels := reader.read(sheet)):
            raise UserError(f"{sheet} has no labels. Write each picture's class into the column `label`.")
        known = labels | known | {digest: name for digest, name in labels.items() if name}
    lying_there = {sheet.resolve(): None for folder in earlier for sheet in sheets.existing(folder, REQUEST)}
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
