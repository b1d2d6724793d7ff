"""How files become pictures. A model keeps its reading, so that it sees new files as it saw those of its training."""

import json
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from con2em_jax.data.images.scales import Scale


class Convention(StrEnum):
    """A rule for turning a file's pixels into RGB."""

    VIEWER = "viewer"  # upright, on white, and with the contrast of deep pixels kept
    DOMAINBED = "domainbed"  # Pillow's `convert("RGB")` and nothing else, for the benchmarks
    RELEASE_0_1 = "0.1"  # upright and on white, with one fixed scale for deep pixels, and no format beyond Pillow's


@dataclass(frozen=True)
class Reading:
    """Holds all that decides how a file becomes a picture."""

    rule: Convention = Convention.VIEWER
    shrink_side: int = 0  # the shorter side to which large photos are shrunk; with 0, none is
    pixel_range: tuple[float, float] | None = None  # black and white in every deep picture, if the user has set them
    scales: tuple[Scale, ...] = ()  # otherwise, the shared ranges; a picture that none suits takes its own
    takes_first_frame: bool = False  # whether a file of several frames stands for its first, or is refused
    minds_channels: bool = False  # whether a TIFF's fourth band and pages may be channels, and DICOM may be inverse

    @property
    def name(self) -> str:
        """Returns a name that differs between readings, and suits a folder."""
        parts = [self.shrink_side, self.rule, *(self.pixel_range or ())]
        if self.scales:
            parts.append(f"scaled{zlib.crc32(json.dumps(self.scales).encode()):08x}")
        if self.takes_first_frame:
            parts.append("first")
        if self.minds_channels:
            parts.append("channels")
        return "_".join(map(str, parts))

    @property
    def is_of_benchmark(self) -> bool:
        """Tells whether files are read as a benchmark's are, and so keep their bytes."""
        return self.rule == Convention.DOMAINBED or (self.rule == Convention.RELEASE_0_1 and not self.shrink_side)

    @property
    def uses_ct_windows(self) -> bool:
        """Tells whether a CT file is shown through the window that it names itself."""
        return not (self.pixel_range or any(scale.in_hounsfield for scale in self.scales))

    def with_scales(self, stored: Iterable[Sequence]) -> "Reading":
        """Returns this reading with these scales, which may be as JSON has them."""
        return replace(self, scales=tuple(Scale(*fields) for fields in stored))

    def for_new_pictures(self) -> "Reading":
        """Returns how a model reads what it is asked about. A protocol's shortcuts are for its files alone."""
        rule = Convention.VIEWER if self.rule == Convention.DOMAINBED else self.rule
        return replace(self, rule=rule, takes_first_frame=False)


def stored_side(image_size: int) -> int:
    """Returns the shorter side that a large photo keeps: enough for every default crop, and shared by nearby sizes."""
    return 128 * max(3, math.ceil(1.5 * image_size / 128))
