"""How far a job has come, from the files in its work directory."""

import contextlib
import json
from pathlib import Path
from typing import Any

from con2em_jax.base import files
from con2em_jax.config.defaults import unflatten
from con2em_jax.storage import adaptations, layout
from con2em_jax.storage.identity import Identity, config_differences
from con2em_jax.storage.workdir import Workdir
from con2em_jax.sweeps.plan import Job

STATES = ("done", "diverged", "failed", "running", "queued", "stopped", "waiting")
ENDED = ("done", "diverged")
LOG = "job.log"
_ATTEMPT = ".job.json"  # hidden, since a run refuses a new directory that holds other files


def state_of(job: Job, folder: Path) -> str:
    """Returns one of `STATES`. Raises if the job's directory holds a run with other settings, which has ended."""
    path = folder / job.name
    if not path.is_dir():
        return "waiting"
    workdir, is_diverged = Workdir(path), (path / layout.DIVERGED).exists()
    if is_diverged or (path / layout.DONE).exists():
        workdir.refuse(_differences(job, path))
        if is_diverged:
            return "diverged"
        steps = job.settings["train.steps"]
        if workdir.outcome(steps) and all(adaptations.is_current(path, name, steps) for name in job.adapters):
            return "done"
    if workdir.is_busy():
        return "running"
    if last_attempt(path).get("error"):
        return "failed"
    return "stopped" if (path / LOG).exists() else "waiting"


def _differences(job: Job, path: Path) -> list[str]:
    stored = Identity.read(path).config
    differences = config_differences(stored, unflatten(job.settings), reached=stored.train.steps)
    was, now = stored.model.weights, job.settings["model.weights"]
    may_have_moved = any(Path(name).expanduser().exists() for name in (was, now))
    if was != now and not may_have_moved:
        differences.append(f"model.weights: was {was!r}, now {now!r}")
    return differences


def last_attempt(path: Path) -> dict[str, Any]:
    """Returns any "error" that ended the job's last attempt, and the "seconds" of all that were not killed."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads((path / _ATTEMPT).read_bytes())
    return {}


def note_attempt(path: Path, error: str | None = None, seconds: float = 0) -> None:
    """Records how an attempt ended, and adds its time to that of earlier ones."""
    content = {"error": error, "seconds": round(last_attempt(path).get("seconds", 0) + seconds, 1)}
    with files.writing_to(path):
        path.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path / _ATTEMPT, json.dumps(content) + "\n")
