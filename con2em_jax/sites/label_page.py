"""The page on which a person labels pictures. It shows no guess, label or file name, since any would sway them."""

import hashlib
import json
from collections.abc import Iterable, Sequence

from PIL import Image

from con2em_jax.base.text import spreadsheet_safe
from con2em_jax.rendering import pages
from con2em_jax.rendering.pages import Thumbnail

MOST = 1000  # pictures on a page
CORRECTIONS = "corrected_labels.csv"
_SIDE = 1280  # the longest

Rows = Sequence[Sequence[str]]  # of the file to save: a header, and a row for each picture with its label second


def for_adapt(site: str, classes: Sequence[str], rows: Rows, pictures: Iterable[Image.Image], file: str) -> str:
    """Returns the page that saves `file`, for `adapt --labels`."""
    return _render(f"Label {site}", classes, rows, pictures, file, "adapt")


def for_fit(name: str, classes: Sequence[str], rows: Rows, pictures: Iterable[Image.Image]) -> str:
    """Returns the page of the doubted labels, for `fit --labels`. Rows beyond the pictures are saved as they are."""
    return _render(f"Check labels of {name}", classes, rows, pictures, CORRECTIONS, "fit")


def _render(
    title: str, classes: Sequence[str], rows: Rows, pictures: Iterable[Image.Image], file: str, command: str
) -> str:
    sheet = {"rows": rows, "file": file, "classes": list(map(spreadsheet_safe, classes))}
    # The browser keeps the answers under this key, so a page of other pictures starts afresh.
    sheet["key"] = hashlib.sha256(json.dumps(sheet).encode()).hexdigest()[:16]
    shown = [Thumbnail.whole(f"Picture {number}", image, _SIDE) for number, image in enumerate(pictures, 1)]
    return pages.render("label.html", name=title, classes=classes, pictures=shown, sheet=sheet, command=command)
