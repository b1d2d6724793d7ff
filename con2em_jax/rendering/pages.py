"""HTML pages, from the templates beside this file. A page is one file that loads nothing, and only one has a script."""

import base64
import hashlib
import io
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup
from PIL import Image

from con2em_jax.base.text import printable


class Chart(NamedTuple):
    """Holds a figure as a page shows it."""

    title: str
    caption: str
    svg: bytes


class Thumbnail(NamedTuple):
    """Holds a small picture as a page shows it."""

    name: str
    side: int
    jpeg: bytes

    @classmethod
    def of(cls, name: str, pixels: np.ndarray, side: int) -> "Thumbnail":
        """Makes one of square `pixels` [H, H, 3] from 0 to 255. Tiny ones are enlarged without blur."""
        encoded = io.BytesIO()
        resampling = Image.Resampling.NEAREST if len(pixels) < side else Image.Resampling.BILINEAR
        Image.fromarray(pixels.astype(np.uint8)).resize((side, side), resampling).save(encoded, "JPEG", quality=80)
        return cls(name, side, encoded.getvalue())

    @classmethod
    def whole(cls, name: str, image: Image.Image, side: int) -> "Thumbnail":
        """Makes one that keeps the picture's shape, and fits a square of this side."""
        encoded, image = io.BytesIO(), image.copy()
        image.thumbnail((side, side))
        image.save(encoded, "JPEG", quality=92, subsampling=0, comment=b"")
        return cls(name, side, encoded.getvalue())


def render(template: str, **values: Any) -> str:
    """Fills a template with values, all of which are escaped."""
    return _TEMPLATES.get_template(template).render(values)


def _shown(value: Any) -> str:
    """Every value passes here before it is escaped. What a macro returns is HTML already."""
    return value if isinstance(value, Markup) else printable(str(value))


def _script_hash(template: str) -> str:
    """Returns the source by which a page's policy lets this script run, and no other."""
    return "sha256-" + base64.b64encode(hashlib.sha256(render(template).encode()).digest()).decode()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("con2em_jax.rendering"),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["base64"] = lambda content: Markup(base64.b64encode(content).decode())
_TEMPLATES.filters["formatted"] = format
_TEMPLATES.globals["script_hash"] = _script_hash
