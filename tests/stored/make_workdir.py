"""Stores a tiny work directory of the current format: python -m tests.stored.make_workdir

Run it once for each new format version, and never again for one that was released.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np

from con2em_jax import restore, train
from con2em_jax.storage import layout
from con2em_jax.storage.checkpoints import Checkpoints
from tests import toys


def thin(array):
    """Zeroes most of a large array, so that the archive stays small."""
    return np.where(np.arange(array.size).reshape(array.shape) % 251, 0, array) if array.size > 500 else array


with tempfile.TemporaryDirectory() as scratch:
    root, workdir = toys.write_sites(Path(scratch, "photos"), per_class=2), Path(scratch, "run")
    config = toys.config(root, {"train.steps": 2, "data.cache_dir": f"{scratch}/cache"})
    train(config, workdir)

    checkpoints = Checkpoints(workdir)
    trees, progress = checkpoints.restore(2, ["predictor", "training"])
    checkpoints.keep_only([])
    checkpoints.save(2, jax.tree.map(thin, trees), progress)
    for path in (workdir / "done", workdir / "results.jsonl"):
        path.unlink()
    train(config, workdir)  # scores the thinned weights

    probabilities = restore(workdir).probabilities(sorted(root.glob("south/*/*")))
    Path(scratch, "probabilities.json").write_text(json.dumps(probabilities.tolist()))
    shutil.rmtree(config.data.cache_dir)
    with tarfile.open(Path(__file__).with_name(f"workdir_v{layout.VERSION}.tar.xz"), "x:xz") as archive:
        archive.add(scratch, ".")
