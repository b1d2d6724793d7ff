"""A network as a serialized `jax.export` function, which runs without the code that defined it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from con2em_jax.base.errors import UserError, first_line
from con2em_jax.config import user_code
from con2em_jax.encoders.description import Encoder, Preprocessing
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network, Picture
from con2em_jax.inference.predictor import Head, Predictor, Queries, Variables
from con2em_jax.runtime import console
from con2em_jax.runtime.devices import Devices
from con2em_jax.storage.models import FUNCTION

MOST_BYTES = 2**31 - 2**24  # of weights: FlatBuffers' limit, less room for the program


def serialize(model: Model, with_features: bool = False) -> bytes:
    """Returns the function, with its weights, from uint8 [n, H, W, 3] to logits [n, K] or to (logits, features)."""
    network = model.network
    if sum(leaf.nbytes for leaf in jax.tree.leaves(network.variables)) > MOST_BYTES:
        cure = "Leave out --jax." if network.is_built_in else "Your code needs one, so predict from the run instead."
        raise UserError(f"A JAX function holds 2 GB, and this model is larger. {cure}")

    if network.encoder.is_int8:
        console.note("The JAX function computes in float32, so it differs from `predict` by the rounding of int8.")

    @jax.jit
    def function(pixels: jax.Array) -> Any:
        logits, features, _ = model.forward(pixels)
        return (logits, features) if with_features else logits

    shape = jax.export.symbolic_shape(f"n, {network.image_size}, {network.image_size}, 3")
    with _no_source_paths(), user_code.blaming([*network.user_files, Path("The export")][0]):
        exporter = jax.export.export(function, platforms=("cpu", "cuda", "rocm", "tpu"))
        return bytes(exporter(jax.ShapeDtypeStruct(shape, jnp.uint8)).serialize())


@dataclass(frozen=True, eq=False)
class SerializedNetwork(Network):
    """A network whose weights and code are all in `content`. Its encoder and head tell only how to ask it."""

    content: bytes = b""

    @classmethod
    def of(cls, content: bytes, image_size: int, test_batch: int) -> "SerializedNetwork":
        """Returns the network for what `serialize` gave."""
        encoder = Encoder(FUNCTION, None, Preprocessing(image_size))
        return cls(encoder, Head(FUNCTION, test_batch=test_batch), {}, content=content)

    def checked(self, folder: Path) -> "SerializedNetwork":
        """Returns itself, or raises if this JAX can't run the function from `folder`. JAX reads it only to run it."""
        try:
            self.logits_and_features([Picture(np.zeros((self.image_size, self.image_size, 3), np.uint8), "")])
        except Exception as error:
            raise UserError(
                f"JAX {jax.__version__} cannot run {folder / FUNCTION} ({first_line(error)}). It promises to load such"
                " a file for six months only. Export the model again from its run: con2em export --workdir=RUN."
            ) from error
        return self

    def forward(self, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs = self._function(pixels)
        return outputs if isinstance(outputs, tuple) else (outputs, outputs[:, :0])

    def predictor(self, microbatch: int) -> Predictor:
        return _FunctionPredictor(self, microbatch)

    @functools.cached_property
    def _function(self) -> Callable[[Any], Any]:
        return jax.jit(jax.export.deserialize(bytearray(self.content)).call)


class _FunctionPredictor(Predictor):
    """Asks a serialized function, on one device."""

    def __init__(self, network: SerializedNetwork, microbatch: int) -> None:
        super().__init__(network.encoder, network.head, Devices((jax.local_devices()[0],)), microbatch)
        self._forward = network.forward

    def answer(self, variables: Variables, queries: Queries) -> tuple[Any, Any]:
        (pixels,), (real,) = jax.device_get(queries)
        if self.head.test_batch:  # each new size is compiled, but the function would take padding for real images
            pixels = pixels[real]
        logits, features = self._forward(pixels)
        padding = [(0, self.batch_size - len(pixels)), (0, 0)]
        return np.pad(logits, padding), np.pad(features, padding)


@contextlib.contextmanager
def _no_source_paths() -> Iterator[None]:
    """Keeps JAX from noting in a program the file that each operation came from."""
    setting = "jax_traceback_in_locations_limit"
    usual = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        yield
    finally:
        jax.config.update(setting, usual)
