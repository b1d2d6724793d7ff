"""Labelled images in domains, as found and before they are prepared."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Item(NamedTuple):
    name: str  # relative to its domain, such as "dog/001.jpg"
    label: str
    content: Path | bytes  # an encoded image

    def read(self) -> bytes:
        """The encoded image. A file that can't be opened reads as empty, and so counts as unreadable."""
        try:
            return self.content if isinstance(self.content, bytes) else self.content.read_bytes()
        except OSError:
            return b""


class Collection(NamedTuple):
    """What a quick look tells of a data set, and a way to get the rest."""

    domains: tuple[str, ...]  # in index order
    stamp: str  # cheap to compute, and changes whenever the content may have
    items: Callable[[], list[list[Item]]]  # for each domain, in the protocol's order
