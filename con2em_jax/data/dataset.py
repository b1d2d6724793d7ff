"""A prepared data set: its index in memory, its images on disk."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from con2em_jax.data import builder
from con2em_jax.data.images import decode
from con2em_jax.errors import UserError

INDEX = "index.json"


@dataclass(frozen=True)
class Dataset:
    folder: Path
    fingerprint: str  # of the relative names and the content
    domains: list[str]
    classes: list[str]  # of all domains, sorted by case-folded name
    names: list[list[str]]  # by domain and row
    labels: list[list[int]]  # by domain and row
    unreadable: list[str]  # the files that were left out
    records: list[Sequence[dict[str, Any]]]

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        try:
            index = json.loads((folder / INDEX).read_text(encoding="utf-8"))
            return cls(folder, **index, records=builder.read(folder, len(index["domains"])))
        except Exception as error:
            raise _damaged(folder, error) from error

    def image(self, domain: int, row: int) -> Image.Image:
        try:
            return decode(self.records[domain][row]["image"])
        except Exception as error:
            raise _damaged(self.folder, error) from error

    def describe(self) -> dict[str, Any]:
        """What a work directory records of its data."""
        images = {domain: len(labels) for domain, labels in zip(self.domains, self.labels, strict=True)}
        return {"fingerprint": self.fingerprint, "images": images, "unreadable": len(self.unreadable)}


def _damaged(folder: Path, error: Exception) -> UserError:
    return UserError(f"The prepared data in {folder} is damaged ({error}). Delete that folder to have it made again.")
