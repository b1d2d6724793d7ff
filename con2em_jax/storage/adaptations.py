"""`adapted-NAME/adaptation.json` in a run's folder: its scores under test-time adaptation, for a report."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from con2em_jax.base import files
from con2em_jax.base.text import slug
from con2em_jax.storage import code
from con2em_jax.storage.formats import Format

NAME = "adaptation.json"
FORMAT = Format("con2em-adaptation", sealed_since=1)


class Adaptation(NamedTuple):
    """The outcome of one adapter's search on one run."""

    title: str
    code_sha256: str | None  # of a user's file
    steps: int  # the run's length at the time
    settings: dict[str, Any]  # those that did best on the sources
    tried: list[dict[str, Any]]  # all "settings", each with its "validation"
    scores: dict[str, float]  # by the keys of a record


def folder_of(workdir: Path, adapter: str) -> Path:
    """Returns where a run keeps the adaptation by an adapter of this name or file."""
    return workdir / f"adapted-{slug(Path(adapter).stem)}"


def write(folder: Path, adaptation: Adaptation) -> None:
    """Stores an adaptation, in place of any earlier one."""
    with files.writing_to(folder):
        folder.mkdir(exist_ok=True)
    FORMAT.write(folder / NAME, adaptation._asdict())


def read(folder: Path) -> Adaptation | None:
    """Returns the adaptation in `folder`, or None if the file is not ours."""
    content = FORMAT.read(folder / NAME)
    return Adaptation(*(content[field] for field in Adaptation._fields)) if content else None


def is_current(workdir: Path, adapter: str, steps: int) -> bool:
    """Tells whether a run of so many steps has a sound adaptation by this adapter, as its code is now."""
    with contextlib.suppress(OSError, ValueError, LookupError):
        stored = read(folder_of(workdir, adapter))
        return stored is not None and (stored.steps, stored.code_sha256) == (steps, code.file_hash(adapter))
    return False
