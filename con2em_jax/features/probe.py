"""Knows an encoder by what it makes of a few fixed pictures, which no hash of its code can tell.

Its code may import anything, and a library may change beneath it. Features differ in their last digits between machines
and batch sizes, so they are compared with a tolerance, and each behaviour gets a store of its own.
"""

import hashlib
import importlib.metadata
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

import con2em_jax
from con2em_jax.base.errors import UserError
from con2em_jax.data.images.crops import resize
from con2em_jax.storage import layout, models

Answers = Mapping[str, np.ndarray]  # the fixed pictures' "features" [4, F], and "logits" [4, K] of a user's predictor

OF_RUN = Path(layout.CODE, models.PROBE)  # in a work directory
# The share of a feature's spread over the pictures by which rounding may move it. docs/cache.md has measurements.
_TOLERANCES = {"float32": 0.01, "bfloat16": 0.25, "int8": 0.25}
_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "onnxruntime", "pillow", "safetensors", "tokenizers")


def pictures(size: int) -> list[np.ndarray]:
    """Returns the four pictures, each uint8 [size, size, 3], from coarse patches of colour to fine noise."""
    rng = np.random.RandomState(0)  # whose stream NumPy keeps for good
    patches = [rng.randint(256, size=(rows, 2 * rows, 3), dtype=np.uint8) for rows in (2, 5, 24, 300)]
    return [resize(Image.fromarray(pixels), size) for pixels in patches]


def check_unchanged(
    stored: Answers, answers: Answers, user_files: Sequence[Path], folder: Path, precision: str = "float32"
) -> None:
    """Raises unless the user's files still give the answers that were stored with the run or the model in `folder`."""
    if changed := [name for name in sorted(stored) if not agree(stored[name], answers[name], precision)]:
        raise UserError(
            f"{' or '.join(map(str, user_files))}, or something that it imports, has changed: it gives other"
            f" {changed[0]} than when {folder} was made. Change it back, or start again in a new --workdir."
        )


def of_run(workdir: Path) -> Answers:
    """Returns the answers that a run stored, or nothing. Only a run on a frozen encoder of the user's has any."""
    try:
        return safetensors.numpy.load((workdir / OF_RUN).read_bytes())
    except (OSError, safetensors.SafetensorError):
        return {}


def agree(stored: np.ndarray, probed: np.ndarray, precision: str = "float32") -> bool:
    """Compares each feature by its own spread, so that a large or a constant one hides no change in the others."""
    if stored.shape != probed.shape:
        return False
    spread, tolerance = probed.std(axis=0), _TOLERANCES[precision]
    allowed = tolerance * (spread + np.median(spread))  # the median is for the features that hardly move
    return bool(np.allclose(stored, probed, rtol=1e-5, atol=allowed))


def hash_of_software(*parts: str) -> str:
    """Returns a hash of the libraries' versions, and of the source in these files or folders of the package."""
    digest = hashlib.sha256(repr([importlib.metadata.version(name) for name in _LIBRARIES]).encode())
    package = Path(con2em_jax.__file__).parent
    for source in sorted(package.rglob("*.py")):
        if any(source.is_relative_to(package / part) for part in parts):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


# Stands for all the code that an encoder of ours runs: this package's source, and its libraries' versions. It is taken
# on import, since the files may be edited or upgraded while a process runs.
SOFTWARE = hash_of_software(".")
