"""Stores what a release writes, at a toy size: python tests/stored/make.py NAME

It uses public names alone, so it runs under any release. Run it under a new name for each new format version, and
never again for one that was released.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.numpy
from PIL import Image

import con2em_jax
from con2em_jax import export, fit, load_config, restore, train

HERE = Path(__file__).absolute().parent
SCRATCH = Path("/tmp/con2em-example")  # runs record their paths
sys.path.append(str(HERE.parents[1]))
from tests import toys  # noqa: E402

SMALL = {"data.root": "photos", "data.image_size": 8, "model.backbone": "tiny.py", "model.weights": "none"}
RUN = SMALL | {"data.test_domains": "south", "train.batch_size": 3, "train.learning_rate": 0.01, "train.eval_every": 4}
FIT = SMALL | {"train.steps": 12, "train.learning_rate": 0.05, "train.average_start": 6}
CONFIGS = {
    "run": ("folder:con2em", RUN | {"model.dropout": 0.1, "train.steps": 8}),
    "copied_method": ("folder:my_coral.py", RUN | {"train.steps": 8}),
    "frozen": ("folder_frozen", RUN | {"train.steps": 8}),
    "scans": ("folder:erm", RUN | {"data.root": "scan_files", "train.steps": 8}),
    "fit": ("folder_frozen:erm", FIT),
}


def con2em(*arguments):
    command = [sys.executable, "-c", "from con2em_jax.cli.main import main; main()", *arguments]
    return subprocess.check_output(command, text=True)


def losses(workdir):
    return [json.loads(line)["loss"] for line in Path(workdir, "results.jsonl").read_text().splitlines()]


def patterned_resnet():
    """ResNet-18's tensors, with values that repeat, so that they compress to nothing."""
    tensors = safetensors.numpy.load_file(huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    pattern = np.random.default_rng(0).normal(size=31).astype(np.float32)
    for name, tensor in tensors.items():
        if tensor.ndim:
            values = np.resize(pattern, tensor.shape)
            tensors[name] = values / tensor[0].size ** 0.5 if tensor.ndim > 1 else 1 + values / 10
    return tensors


def write_scans(root):
    """Wide 16-bit pictures in train and test folders, in bursts of two, of which one has a second page."""
    rng = np.random.default_rng(0)
    for site, split, label in itertools.product(["east", "south"], ["train", "test"], ["cold", "warm"]):
        (folder := root / site / split / label).mkdir(parents=True)
        for burst in range(2):
            scene = rng.integers(2000, size=(4, 8)) + (3000 if label == "warm" else 0)
            first, second = (Image.fromarray(np.uint16(scene + shot)) for shot in range(2))
            first.save(folder / f"{burst}a.png")
            second.save(folder / f"{burst}b.tif", save_all=True, append_images=[first.copy()] * burst)


SCRATCH.mkdir()
os.chdir(SCRATCH)
os.environ["XDG_CACHE_HOME"] = str(SCRATCH / "cache")
photos = sorted(toys.write_sites(Path("photos"), per_class=2).glob("south/*/*"))
write_scans(Path("scan_files"))
shutil.copy(HERE.with_name("tiny_encoder.py"), "tiny.py")
shutil.copy(Path(con2em_jax.__file__).with_name("methods") / "coral.py", "my_coral.py")
expected = {"configs": CONFIGS, "losses": {}, "probabilities": {}}

# Runs that are half done, and the losses that they should go on to.
for name in ("run", "copied_method", "frozen", "scans"):
    file, settings = CONFIGS[name]
    train(load_config(file, settings | {"train.steps": 4}), name)
    train(load_config(file, settings), "whole")
    expected["losses"][name] = losses("whole")
    shutil.rmtree("whole")

# A fit, one that has only its first fold, and the export of a user's encoder.
expected["fit"] = fit(load_config(*CONFIGS["fit"]), "fit")
shutil.copytree("fit/folds/east", "begun_fit/folds/east")
export("fit", "export", backbone="tiny.py")

# The export of one of our encoders.
safetensors.numpy.save_file(patterned_resnet(), "resnet.safetensors")
resnet = {"model.backbone": "resnet18", "model.weights": "resnet.safetensors", "data.image_size": 16}
fit(load_config("folder_frozen:erm", FIT | resnet | {"train.learning_rate": 1e-3}), "resnet")
export("resnet", "resnet_export")

for name, own in [("run", "tiny.py"), ("fit", "tiny.py"), ("export", None), ("resnet_export", None)]:
    expected["probabilities"][name] = restore(name, backbone=own).probabilities(photos).tolist()

# A sweep with one of its two trials done, and the table of both.
settings = {"model.backbone": "tiny.py", "train.learning_rate": 0.05}
toys.write_sweep(Path("sweep.py"), "photos", {"methods": "erm", "trials": 2, "keep": "model", "settings": settings})
con2em("sweep", "sweep.py", "--workdir=sweep", "--trials=1")
con2em("sweep", "sweep.py", f"--workdir={shutil.copytree('sweep', 'whole')}")
expected["table"] = json.loads(con2em("report", "whole", "--json", "--print_only"))["tables"][0]

Path("expected.json").write_text(json.dumps(expected))
for path in ["whole", "resnet", "cache"]:
    shutil.rmtree(path)
for path in [Path("resnet.safetensors"), *Path().rglob("events.*"), *Path().rglob("job.log")]:
    path.unlink()
with tarfile.open(HERE / f"{sys.argv[1]}.tar.xz", "x:xz") as archive:
    archive.add(".")
shutil.rmtree(SCRATCH)
