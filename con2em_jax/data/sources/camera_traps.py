"""Joins the parts of a COCO-style file, or of a Camtrap DP package, into one table with a row for each image."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.data.sources.label_table import LabelTable, as_text, of_records
from con2em_jax.data.sources.names import determines, gathered

Record = dict[str, str]
_PACKAGE = ("deployments.csv", "media.csv", "observations.csv")
_MISSING = ("NA", "NaN", "nan")  # as the standard declares
_WITHOUT_SPECIES = ("blank", "human", "vehicle")  # the other types of observation say that nobody knows


def from_coco(path: Path, content: Mapping[str, Any]) -> LabelTable:
    """Labels each image by the category of its annotations. Boxes are ignored."""
    try:
        for kind, key in (("images", "file_name"), ("categories", "name")):
            ids, titles = ([as_text(each.get(name)) for each in content.get(kind, [])] for name in ("id", key))
            if not determines(ids, titles):
                raise UserError(f"{path} gives several {kind} the same id, so its labels can't be told. Renumber them.")
        categories = {as_text(category["id"]): category["name"] for category in content.get("categories", [])}
        labels: dict[str, list[str]] = {}
        for note in content.get("annotations", []):
            category = as_text(note.get("category_id"))
            labels.setdefault(as_text(note["image_id"]), []).append(categories[category] if category else "")
        records = [{**image, "category": labels.get(as_text(image["id"]))} for image in content["images"]]
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is not in COCO's format ({error!r}). Each image needs an id, each category an id and a name, and"
            " each annotation an image_id and the id of a category."
        ) from error
    return of_records(path, records, {"path": "file_name", "label": "category"})


def is_in_package(path: Path) -> bool:
    """Tells whether `path` is one of the files of a Camtrap DP package."""
    return path.name in (*_PACKAGE, "datapackage.json") and all(path.with_name(name).is_file() for name in _PACKAGE)


def from_package(folder: Path, read: Callable[[Path], LabelTable]) -> LabelTable:
    """Labels each image by its observations, or else by those of the events during which it was taken."""
    deployments = _records(read(folder / "deployments.csv"), ["deploymentID"])
    media = _records(read(folder / "media.csv"), ["mediaID", "deploymentID", "filePath"])
    observations = _records(read(folder / "observations.csv"), ["deploymentID", "observationType"])

    places = {deployment["deploymentID"]: deployment for deployment in deployments}
    by_image = gathered(observations, lambda seen: seen.get("mediaID", ""))
    events = gathered(by_image.pop("", []), lambda seen: seen["deploymentID"])
    timelines = {deployment: _timeline(spans) for deployment, spans in events.items()}

    records = []
    for image in media:
        deployment = image["deploymentID"]
        place = places.get(deployment, {})
        during = timelines[deployment](_seconds(image.get("timestamp", ""))) if deployment in timelines else []
        observed = by_image.get(image["mediaID"], during)
        record: dict[str, Any] = {**place, **image}
        further_keys = observed[0].keys() - record.keys() if observed else ()
        record |= {key: [seen[key] for seen in observed] for key in further_keys}
        record["scientificName"] = [_label(seen) for seen in observed]
        record["locationID"] = place.get("locationID") or place.get("locationName") or deployment
        record["eventID"] = next((seen["eventID"] for seen in observed + during if seen.get("eventID")), "")
        if "://" in image["filePath"]:  # a downloaded copy has the file's own name
            record["filePath"] = image.get("fileName") or image["filePath"]
        records.append(record)
    roles = {"path": "filePath", "label": "scientificName", "site": "locationID", "group": "eventID"}
    if not records:
        raise UserError(f"{folder / 'media.csv'} lists no images. Add a row for each beneath the header.")
    return of_records(folder / "media.csv", records, roles)


def _timeline(events: Sequence[Record]) -> Callable[[float], list[Record]]:
    """Returns a function that finds the events of one deployment during which a time lies."""
    starts, ends = (np.array([_seconds(event.get(key, "")) for event in events]) for key in ("eventStart", "eventEnd"))
    return lambda time: [events[index] for index in np.flatnonzero((starts <= time) & (time <= ends)).tolist()]


def _seconds(timestamp: str) -> float:
    """Returns NaN, which lies in no span, unless the time is in ISO 8601 as the standard asks."""
    try:
        return datetime.datetime.fromisoformat(timestamp).timestamp()
    except (ValueError, OverflowError):
        return np.nan


def _label(seen: Record) -> str:
    kind = seen["observationType"]
    return seen.get("scientificName") or (kind if kind in _WITHOUT_SPECIES else "")


def _records(table: LabelTable, required: Sequence[str]) -> list[Record]:
    if lacking := [name for name in required if name not in table.header]:
        raise UserError(f"{table.path} has no column {lacking[0]}, which Camtrap DP 1.0 asks for. Export it again.")
    return [
        dict(zip(table.header, ("" if cell in _MISSING else cell for cell in row.cells), strict=True))
        for row in table.rows()
    ]
