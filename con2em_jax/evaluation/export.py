"""Writes a model in forms that need neither its work directory nor this package."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

from con2em_jax import user_code
from con2em_jax.evaluation.model import PathLike
from con2em_jax.evaluation.predictor import logits_and_features
from con2em_jax.evaluation.restored import Restored, restore_run
from con2em_jax.evaluation.torch_formats import torch_files
from con2em_jax.storage import exports
from con2em_jax.storage.identity import Identity


def export(
    workdir: PathLike,
    out: PathLike | None = None,
    step: int | None = None,
    *,
    method: PathLike | None = None,
    backbone: PathLike | None = None,
) -> Path:
    """Exports a run's model to the folder `out`, by default `export` in the work directory, and returns that.

    It always holds a serialized `jax.export` function, and for a ResNet or DINOv2 with a plain head also the files
    that timm or transformers load. The other arguments are those of `restore`.
    """
    path = Path(workdir).expanduser()
    folder = Path(out).expanduser() if out else path / "export"
    identity = Identity.read(path)
    exports.earlier_files(folder)  # to refuse it before the slow part
    model = restore_run(identity, path, step, method, backbone)
    about = {
        "classes": model.classes,
        "step": model.step,
        "image_size": model.config.data.image_size,
        "shrink_side": model.side,
        "test_batch": model.method.test_batch,
        "temperature": model.temperature,
    }
    with user_code.blaming(Path(backbone or method or "The export")):
        function = _serialize(model)
    exports.write(folder, about, {exports.FUNCTION: function, **torch_files(model)})
    return folder


def _serialize(model: Restored) -> bytes:
    """uint8 [n, H, W, 3] → logits [n, K], for any n, with the weights and the normalisation inside."""

    def logits(pixels: jax.Array) -> jax.Array:
        variables, real = jax.tree.map(jnp.asarray, model.variables), jnp.ones(pixels.shape[0], bool)
        found, _ = logits_and_features(model.encoder, model.method, model.config, variables, pixels, real)
        return found / model.temperature

    size = model.config.data.image_size
    pixels = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {size}, {size}, 3"), jnp.uint8)
    with _no_source_paths():
        return bytes(jax.export.export(jax.jit(logits), platforms=("cpu", "cuda", "rocm", "tpu"))(pixels).serialize())


@contextlib.contextmanager
def _no_source_paths() -> Iterator[None]:
    """By default, JAX notes in a program the file that each operation came from."""
    setting = "jax_traceback_in_locations_limit"
    usual = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        yield
    finally:
        jax.config.update(setting, usual)
