"""Toy data, a toy config, and ways to start and compare real runs."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from con2em_jax import load_config
from con2em_jax.data.pipeline.batches import Pictures, Sampler
from con2em_jax.data.pipeline.prepare import Cache
from con2em_jax.data.sources.locate import find_collection
from con2em_jax.data.sources.options import Options
from con2em_jax.runtime.devices import Devices
from con2em_jax.storage import records
from con2em_jax.storage.checkpoints import PREDICTOR, TRAINING, Checkpoints
from con2em_jax.storage.identity import FORMAT
from con2em_jax.storage.metrics import CALIBRATION
from tests import forking, tiny_encoder

REPOSITORY = Path(__file__).parents[1]
REFERENCE = Path(__file__).parent / "reference"
CON2EM = Path(sys.executable).with_name("con2em")
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
SETTINGS = {
    "data.test_domains": "south",
    "data.image_size": 8,
    "data.crop_area": 0.7,
    "data.flip": True,
    "data.colour_jitter": 0.1,
    "data.greyscale": 0.1,
    "model.backbone": "mnist",
    "model.weights": "none",
    "model.dropout": 0.1,
    "train.steps": 12,
    "train.eval_every": 4,
    "train.log_every": 3,
    "train.batch_size": 3,  # so cells are often absent, and four devices need padding
    "train.learning_rate": 1e-3,
    "train.microbatch": 4,
    "train.average": "none",
}
TINY = {"model.backbone": str(REPOSITORY / "tests/tiny_encoder.py")}
PLAIN = TINY | {"data.colour_jitter": 0.0, "data.greyscale": 0.0, "model.dropout": 0.0}  # the quickest to compile


def reference(name):
    return json.loads((REFERENCE / f"{name}.json").read_text(encoding="utf-8"))


def write_sites(root, sites=("east", "north", "south"), per_class=7):
    rng = np.random.default_rng(0)
    for site in sites:
        for name, colour in COLOURS.items():
            (root / site / name).mkdir(parents=True)
            for index in range(per_class):
                pixels = np.clip(rng.normal(colour, 40, (10, 12, 3)), 0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / site / name / f"{name}{index}.png")
    return root


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def prepared(root, cache="", name="folder", **settings):
    data = load_config(name).data
    data.update(cache_dir=str(cache), **settings)
    return Cache.of(data).prepare(find_collection(name, str(root), options=Options.of(data)))


def training_batch(splits, cropper, seed, step, size, devices=None, balanced=False):
    """[devices, N, b, ...] images and labels, as the loop gets them."""
    sampler = Sampler(splits.train, size, seed, devices or Devices(tuple(jax.devices()[:1])), balanced)
    return jax.device_get(sampler.images(sampler.crops(Pictures(splits.dataset), cropper, step)))


def config(root, overrides=None, method="con2em"):
    return load_config(f"folder:{method}", {"data.root": str(root), **SETTINGS, **(overrides or {})})


def flags(root, workdir, overrides=None, method="con2em"):
    settings = {"data.root": root, **SETTINGS, **(overrides or {})}
    return [
        f"--config=folder:{method}",
        f"--workdir={workdir}",
        *(f"--config.{key}={value}" for key, value in settings.items()),
    ]


def tiny_variables():
    return tiny_encoder.ENCODER.init(jax.random.key(0), np.zeros((1, 8, 8, 3)))


def write_sweep(path, root, *blocks):
    """A sweep of quick jobs on one target."""
    settings = {
        key: value for key, value in SETTINGS.items() if key not in ("data.test_domains", "train.learning_rate")
    }
    settings |= {**TINY, "data.root": str(root), "data.colour_jitter": 0.0, "train.eval_every": 12}
    blocks = [
        {"datasets": "folder", "targets": "south", **b, "settings": settings | b.get("settings", {})} for b in blocks
    ]
    path.write_text(
        f"from con2em_jax import default_sweep\nget_config = lambda: [default_sweep(**b) for b in {blocks}]"
    )
    return path


@contextlib.contextmanager
def started(arguments, *, script="train.py", devices=1, env=None, fresh=False, **options):
    """A real process, which does not outlive the block.

    It is forked with its imports done. A new interpreter starts if `fresh`, or for an `env` or any option but `cwd`.
    """
    arguments = [REPOSITORY / script, *arguments]
    if fresh or env or options.keys() - {"cwd"} or not forking.is_possible():
        process = subprocess.Popen(
            [sys.executable, *arguments],
            env={**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
    else:
        process = forking.Forked(arguments, devices, **options)
    with process:
        try:
            yield process
        finally:
            process.kill()


def ended(process, timeout=180):
    stdout, stderr = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def command(arguments, *, status=0, **options):
    with started(arguments, **options) as process:
        result = ended(process)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def con2em(*arguments, **options):
    return command(arguments, script=CON2EM, **options)


def wait_until(condition, process, timeout=180):
    """Whether `condition` came true before the process ended."""
    deadline = time.monotonic() + timeout
    while not condition():
        if process.poll() is not None:
            return False
        assert time.monotonic() < deadline, "the process hangs"
        time.sleep(0.002)
    return True


def pmap_compilations(caplog):
    """From a log taken under `jax.log_compiles`, where a pmapped function is known by its wrapper's name."""
    return sum(re.match(r"Compiling jit\((_fun|step|answer)\)", message) is not None for message in caplog.messages)


def arrays(workdir, step=None):
    """All of a checkpoint, by default the latest."""
    checkpoints = Checkpoints(workdir)
    return checkpoints.restore(step or checkpoints.steps()[-1], [PREDICTOR, TRAINING])[0]


def untimed_records(workdir):
    return [
        {key: value for key, value in line.items() if key not in ("step_time", "input_wait")}
        for line in records.read(workdir)
    ]


def amend_identity(workdir, change):
    """Rewrites `config.json` as a run with `change(content)` would have written it."""
    content = FORMAT.read(workdir / "config.json")
    change(content)
    FORMAT.write(workdir / "config.json", content)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def assert_identical(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), first, second)


def assert_close(first, second, tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance), first, second)


def assert_same_run(first, second):
    """Bit for bit: the kept checkpoints, the records and the summary."""
    assert (first / "done").exists()
    assert Checkpoints(first).steps() == Checkpoints(second).steps()
    for step in Checkpoints(first).steps():
        assert_identical(arrays(first, step), arrays(second, step))
    assert untimed_records(first) == untimed_records(second)
    assert (first / "summary.json").read_text() == (second / "summary.json").read_text()


def assert_similar_run(first, second):
    """Up to float32 rounding, which Adam magnifies in single weights, though not in the losses or the bank."""
    np.testing.assert_allclose(*([line["loss"] for line in records.read(run)] for run in (first, second)), rtol=1e-3)
    assert_close(*(arrays(run)[TRAINING]["method"] for run in (first, second)), 1e-3)
    assert_same_scores(*(json.loads((run / "summary.json").read_text()) for run in (first, second)), 1e-3)


def assert_same_scores(first, second, tolerance=1e-5):
    """All that is counted is equal. The calibration error and the log loss are sums of floats, which round."""
    assert first.keys() == second.keys()
    for key, value in first.items():
        if key.endswith(CALIBRATION):
            assert_close(value, second[key], tolerance)
        elif isinstance(value, dict):
            assert_same_scores(value, second[key], tolerance)
        else:
            assert value == second[key], key
