"""What a person should know of a picture that could be read."""

from typing import NamedTuple

# By kind, gravest first.
MESSAGES = {
    "cut_short": "Files that end early are kept, as DomainBed keeps them",
    "old_scale": (
        "Deep pictures lose their contrast on the fixed scale of a benchmark, or of a model from release 0.1."
        " Train on your own images in a new work directory, or save these with 8 bits"
    ),
    "other_scale": (
        "Deep pictures have far other levels than those of training, so each is scaled by its own range."
        " If the level is the signal, convert them to the units of training"
    ),
    "faint": (
        "Pictures have little contrast within their shared scale, data.pixel_range or their DICOM window."
        " Check that the range suits them"
    ),
    "cut_to_8_bits": "Pillow has cut these pictures to 8 bits. Give their paths instead",
    "flat": "Pictures are all one colour",
    "unused": "Files have channels or further pictures that go unused",
}


class Remark(NamedTuple):
    """Something that was noticed while a picture was decoded."""

    kind: str  # a key of `MESSAGES`
    detail: str = ""

    def about(self, name: str) -> str:
        """Names the picture, with the detail if there is one."""
        return f"{name}: {self.detail}" if self.detail else name


def unused(used: int, total: int, noun: str) -> str:
    """Returns words such as "2 of 3 pages", or an empty string if all are used."""
    return f"{total - used:,} of {total:,} {noun}" if total > used else ""


def several_frames(count: int) -> ValueError:
    """Returns the reason why such a file is not read."""
    return ValueError(f"{count:,} frames, of which no one stands for all; save those that matter as pictures")
