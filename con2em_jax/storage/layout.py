"""The names of a work directory's files. docs/runs.md describes each."""

CONFIG = "config.json"
RECORDS = "results.jsonl"
SUMMARY = "summary.json"
CONFUSION = "confusion.npz"
FEATURES = "features.npz"
CHECKPOINTS = "checkpoints"
CODE = "code"  # copies of the user's files
PROBE = "code/probe.npz"  # what a frozen encoder of the user's made of some fixed pictures
LOCK = ".lock"

# What `fit` adds.
FOLDS = "folds"  # a work directory for each held-out site
ANSWERS = "answers.npz"  # in each of those
ESTIMATE = "estimate.json"
REPORT = "report.html"
SUSPECTS = "wrong_labels.csv"

# Markers.
DONE = "done"
DIVERGED = "diverged"
DROPPED = "dropped"  # holds what is left of the checkpoints: "model" or "records"
