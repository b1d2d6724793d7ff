"""One self-contained HTML page of a data set: its counts, the findings, and pictures as the model will see them."""

import base64
import html
import io
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from con2em_jax import console
from con2em_jax.data import report
from con2em_jax.data.checks import Finding
from con2em_jax.data.colour import Recolour
from con2em_jax.data.crops import Cropper, resize
from con2em_jax.data.dataset import Dataset, Place
from con2em_jax.data.splits import Splits
from con2em_jax.text import printable

_SIDE = 96  # of a picture on the page
_PER_CELL, _IN_ALL = 3, 2000  # samples; a cell gets at least one
_CASES, _CASES_WITH_PICTURES = 200, 12
_HEAD = f"""<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Data check</title><style>
:root {{ color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }}
body {{ margin: 2rem }} h1, li {{ overflow-wrap: anywhere }}
table {{ border-collapse: collapse }} th, td {{ padding: .3rem .7rem; border-bottom: 1px solid #8884 }}
th {{ text-align: left }} thead th {{ position: sticky; top: 0; background: Canvas }}
.counts td, .counts thead th {{ text-align: right; font-variant-numeric: tabular-nums }}
.samples td {{ white-space: nowrap; line-height: 0 }} .samples div + div {{ margin-top: 2px }}
img {{ width: {_SIDE}px; height: {_SIDE}px; margin-right: 2px; outline: 1px solid #8884 }}
summary {{ cursor: pointer; font-weight: 600; margin: .4rem 0 }} li {{ margin-bottom: .3rem }}
</style>"""


def render(splits: Splits, findings: Sequence[Finding], data: ConfigDict, seed: int) -> str:
    dataset = splits.dataset
    header, *counts = ([_text(cell) for cell in row] for row in report.count_rows(dataset))
    listed = [_finding(dataset, finding) for finding in findings] or ["<p>The checks found nothing.</p>"]
    return "\n".join(
        [
            _HEAD,
            f"<h1>Data check: {_text(data.root.rpartition('/')[2] or data.name)}</h1>",
            f"<p>{_text(report.headline(splits))}</p>",
            "<h2>Images</h2>",
            _table("counts", header, counts),
            "<h2>Findings</h2>",
            *listed,
            "<h2>Samples</h2>",
            "<p>In each cell, the upper row is as evaluation loads the pictures, and the lower row as training"
            " augments them. Point at a picture for its file.</p>",
            _table("samples", header[:-1], list(_samples(dataset, data, seed))),
            "</html>\n",
        ]
    )


def _finding(dataset: Dataset, finding: Finding) -> str:
    cases = [_text(case) for case in finding.cases[:_CASES]]
    for index, places in enumerate(finding.pictures[:_CASES_WITH_PICTURES]):
        pictures = (_picture(dataset, place, resize(dataset.image(*place), _SIDE)) for place in places[:4])
        cases[index] += f"<div>{''.join(pictures)}</div>"
    if len(finding.cases) > _CASES:
        cases.append(f"and {len(finding.cases) - _CASES} more")
    items = "".join(f"<li>{case}</li>" for case in cases)
    return f"<details><summary>{_text(finding.message)} ({len(finding.cases)})</summary><ul>{items}</ul></details>"


def _samples(dataset: Dataset, data: ConfigDict, seed: int) -> Iterator[list[str]]:
    """A row for each class."""
    rng, crop = np.random.default_rng(seed), Cropper(data.image_size, data.crop_area, data.flip)
    recolour = jax.jit(Recolour(data.colour_jitter, data.greyscale, data.inputs).recolour)
    labels = [np.array(own) for own in dataset.labels]
    count = min(_PER_CELL, max(1, _IN_ALL // (len(labels) * len(dataset.spellings))))

    def cell(domain: int, label: int) -> str:
        loaded, augmented = "", ""
        for row in rng.permutation(np.flatnonzero(labels[domain] == label))[:count]:
            image, key = dataset.image(domain, row), jax.random.key(rng.integers(2**31))
            loaded += _picture(dataset, (domain, row), resize(image, data.image_size))
            augmented += _picture(dataset, (domain, row), np.rint(np.asarray(recolour(crop(image, rng), key)) * 255))
        return f"<div>{loaded}</div><div>{augmented}</div>" if loaded else "none"

    for label, name in enumerate(console.progress(dataset.classes, "Drawing", unit="class")):
        yield [_text(name), *(cell(domain, label) for domain in range(len(labels)))]


def _picture(dataset: Dataset, place: Place, pixels: np.ndarray) -> str:
    encoded = io.BytesIO()
    resampling = Image.Resampling.NEAREST if len(pixels) < _SIDE else Image.Resampling.BILINEAR
    Image.fromarray(pixels.astype(np.uint8)).resize((_SIDE, _SIDE), resampling).save(encoded, "JPEG", quality=80)
    name, content = _text(dataset.paths[place[0]][place[1]]), base64.b64encode(encoded.getvalue()).decode()
    return f'<img alt="{name}" title="{name}" src="data:image/jpeg;base64,{content}">'


def _table(kind: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "\n".join(f"<tr><th>{row[0]}</th>{''.join(f'<td>{cell}</td>' for cell in row[1:])}</tr>" for row in rows)
    return f'<table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _text(text: str) -> str:
    return html.escape(printable(text))
