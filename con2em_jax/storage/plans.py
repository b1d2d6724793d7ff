"""`sweep.json`: the jobs that a sweep means to run, so that a report can name those that are missing."""

from collections.abc import Sequence
from pathlib import Path

from con2em_jax.storage.formats import Format

NAME = "sweep.json"
FORMAT = Format("con2em-sweep")  # covers the sweep folder's layout too
JOBS = "*/*/*/trial*"  # the pattern of the jobs' work directories


def write(folder: Path, jobs: Sequence[str]) -> None:
    FORMAT.write(folder / NAME, {"jobs": list(jobs)})


def read(folder: Path) -> list[str]:
    """The jobs' paths beneath `folder`. Empty if it holds no plan of ours."""
    try:
        content = FORMAT.read(folder / NAME)
    except (OSError, ValueError):
        return []
    return content["jobs"] if content else []
