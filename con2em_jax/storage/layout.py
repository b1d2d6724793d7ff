"""The names of a work directory's files, which docs/runs.md describes, and its lock."""

from contextlib import AbstractContextManager
from pathlib import Path

from con2em_jax.runtime import locks

CONFIG = "config.json"
RECORDS = "results.jsonl"
SUMMARY = "summary.json"
CONFUSION = "confusion.npz"
FEATURES = "features.npz"
CHECKPOINTS = "checkpoints"
CODE = "code"  # copies of the user's files
LOCK = ".lock"

# What `fit` adds.
FOLDS = "folds"  # a work directory for each held-out site
ANSWERS = "answers.npz"  # in each of those
TUNING = "tuning"  # with --finetune, the folder for those and for the final run
ESTIMATE = "estimate.json"
REPORT = "report.html"
LABEL_PAGE = "label.html"
HELD_OUT = "held_out.csv"
SUSPECTS = "wrong_labels.csv"

# Markers.
DONE = "done"
DIVERGED = "diverged"
DROPPED = "dropped"  # holds what is left of the checkpoints: "model" or "records"


def locked(workdir: Path) -> AbstractContextManager[locks.Held]:
    """Keeps other processes from writing to a work directory, and creates it if need be."""
    refusal = f"Another process is training in {workdir}. Wait for it, or choose another --workdir."
    return locks.alone(workdir / LOCK, refusal)
