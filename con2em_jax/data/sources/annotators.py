"""Turns the exports of Label Studio and CVAT into a table with a row for each image. Boxes give only their class."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from con2em_jax.base.errors import UserError, first_line
from con2em_jax.data.sources.label_table import LabelTable, of_records


def is_label_studio(records: Sequence[Mapping[str, Any]]) -> bool:
    """Tells whether these are the tasks of its full JSON export."""
    return all(isinstance(record.get("data"), dict) and "annotations" in record for record in records)


def from_label_studio(path: Path, tasks: Sequence[Mapping[str, Any]]) -> LabelTable:
    """Labels each task by all annotations that were not skipped. A model's predictions are no labels."""
    records = []
    try:
        for task in tasks:
            results = [each for note in task["annotations"] if not note.get("was_cancelled") for each in note["result"]]
            values = [each.get("value", {}) for each in results]
            chosen = [
                value[key] for value in values for key in value if key.endswith(("choices", "labels", "taxonomy"))
            ]
            records.append({**task["data"], "annotation": chosen})
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not as Label Studio writes it ({error!r}). Export it again, as JSON.") from error
    return of_records(path, records, {"label": "annotation"})


def from_cvat(path: Path, content: bytes) -> LabelTable:
    """Reads "CVAT for images", which is the only XML that we read."""
    try:
        images = ElementTree.fromstring(content).findall("image[@name]")
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not valid XML: {first_line(error)}. Export it again.") from error
    if not images:
        raise UserError(f"{path} is XML, of which only CVAT's export for images is read. Save its labels as CSV.")
    records = [{**image.attrib, "tags": [shape.get("label") for shape in image]} for image in images]
    return of_records(path, records, {"path": "name", "label": "tags"})
