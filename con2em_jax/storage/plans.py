"""`sweep.json`: the jobs that a sweep means to run, so that a report can name those that are missing."""

import json
from collections.abc import Sequence
from pathlib import Path

from con2em_jax import files
from con2em_jax.errors import UserError

NAME = "sweep.json"
FORMAT, VERSION = "con2em-sweep", 1  # covers the sweep folder's layout too


def write(folder: Path, jobs: Sequence[str]) -> None:
    content = {"format": FORMAT, "format_version": VERSION, "jobs": list(jobs)}
    files.write_atomically(folder / NAME, json.dumps(content, indent=1) + "\n")


def read(folder: Path) -> list[str]:
    """The jobs' paths beneath `folder`. Empty if it holds no plan of ours."""
    try:
        content = json.loads((folder / NAME).read_bytes())
        if content["format"] != FORMAT:
            return []
    except (OSError, ValueError, LookupError, TypeError):
        return []
    if content["format_version"] != VERSION:
        raise UserError(
            f"{folder / NAME} has format version {content['format_version']!r}, and this release reads only"
            f" version {VERSION}. Upgrade con2em-jax."
        )
    return content["jobs"]
