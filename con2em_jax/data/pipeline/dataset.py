"""A prepared data set: its index in memory, its images on disk."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from con2em_jax.base.errors import UserError
from con2em_jax.data.images.decoding import decode
from con2em_jax.data.images.reading import Convention
from con2em_jax.data.images.remarks import Remark
from con2em_jax.data.images.scales import Extent, Scale
from con2em_jax.data.pipeline import builder
from con2em_jax.data.pipeline.checksums import CHECKSUMS

INDEX, THUMBNAILS = "index.json", "thumbnails.bin"
Place = tuple[int, int]  # of an image: its domain and its row


@dataclass(frozen=True)
class Dataset:
    folder: Path
    rule: Convention  # by which the records are decoded
    records: list[Sequence[dict[str, Any]]]
    fingerprint: str  # of the relative names, the labels, the groups and the content
    domains: list[str]
    spellings: list[list[str]]  # of each class, commonest first; the classes are sorted by case-folded name
    # By domain and row:
    paths: list[list[str]]
    labels: list[list[int]]
    groups: list[list[str]]  # empty for an image on its own
    digests: list[list[str]]  # of the pixels
    # What preparation found:
    lookalikes: list[list[list[int]]]  # sets of places
    site_lookalikes: list[list[list[int]]]  # for each domain, sets of rows that were found without regard to the others
    unreadable: list[tuple[str, str]]  # the files that were left out, each with the reason
    cut_short: list[str]  # a benchmark's JPEG files that end early, and were kept
    remarks: list[tuple[Place, Remark]]  # on pixels
    extents: list[tuple[Place, Extent]]  # of the deep pictures
    scales: Sequence[Scale] = ()  # that those were brought to 8 bits by

    @classmethod
    def open(cls, folder: Path, rule: Convention) -> "Dataset":
        try:
            index = json.loads((folder / INDEX).read_bytes())
            index["remarks"] = [(tuple(place), Remark(*fields)) for place, fields in index["remarks"]]
            index["extents"] = [(tuple(place), Extent(*fields)) for place, fields in index["extents"]]
            return cls(folder, rule, builder.read(folder, len(index["domains"])), **index)
        except Exception as error:
            raise _damaged(folder, error) from error

    @property
    def classes(self) -> list[str]:
        return [spelt[0] for spelt in self.spellings]

    @property
    def sizes(self) -> dict[str, int]:
        return {domain: len(labels) for domain, labels in zip(self.domains, self.labels, strict=True)}

    @property
    def places(self) -> list[Place]:
        """Of all images, domain by domain."""
        return [(domain, row) for domain, labels in enumerate(self.labels) for row in range(len(labels))]

    def image(self, domain: int, row: int) -> Image.Image:
        try:
            return decode(self.records[domain][row]["image"], self.rule)
        except Exception as error:
            raise _damaged(self.folder, error) from error

    def thumbnails(self) -> bytes:
        """Those by which lookalikes are found, in the order of `places`."""
        return (self.folder / THUMBNAILS).read_bytes()

    def describe(self) -> dict[str, Any]:
        """What a work directory records of its data."""
        counts = {"images": self.sizes, "classes": len(self.spellings), "unreadable": len(self.unreadable)}
        scales = {"scales": list(map(list, self.scales))} if self.scales else {}
        return {"fingerprint": self.fingerprint, **counts, **scales}


def _damaged(folder: Path, error: Exception) -> UserError:
    """Without its checksums, the copy no longer passes for sound."""
    with contextlib.suppress(OSError):
        (folder / CHECKSUMS).unlink()
    return UserError(f"The prepared data in {folder} is damaged ({error}). Run the same command again to mend it.")
