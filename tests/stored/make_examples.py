"""Stores a tiny sweep, fit and export of the current formats: python -m tests.stored.make_examples NAME

Run it under a new name for each new format version, and never again for one that was released.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from con2em_jax import export, fit, load_config, restore
from con2em_jax.reports.report import Report
from tests import toys

stored = Path(__file__).absolute().with_name(f"{sys.argv[1]}.tar.xz")
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    root = toys.write_sites(Path("photos"), per_class=2)
    shutil.copy(toys.TINY["model.backbone"], "tiny.py")
    settings = {"model.backbone": "tiny.py", "model.weights": "none", "train.learning_rate": 0.05, "train.steps": 12}

    toys.write_sweep(Path("sweep.py"), root, {"methods": "erm", "trials": 2, "keep": "model", "settings": settings})
    toys.con2em("sweep", "sweep.py", "--workdir=sweep")
    small = {"data.root": "photos", "data.image_size": 8, "train.average_start": 6}
    fit(load_config("folder_frozen:erm", settings | small), "fit")
    export("fit", "export", backbone="tiny.py")

    probabilities = restore("export").probabilities(sorted(root.glob("south/*/*")))
    expected = {"probabilities": probabilities.tolist(), "rows": Report.of(Path("sweep")).grids[0].rows}
    Path("expected.json").write_text(json.dumps(expected))
    for path in [*Path().rglob("events.*"), *Path().rglob("job.log")]:
        path.unlink()
    with tarfile.open(stored, "x:xz") as archive:
        archive.add(".")
