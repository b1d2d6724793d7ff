"""A model's ONNX file, which is handed over only if onnxruntime gets our answers from it."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from con2em_jax.base.errors import UserError, first_line
from con2em_jax.features import probe
from con2em_jax.inference.model import Model, Outputs
from con2em_jax.inference.network import Network, Picture
from con2em_jax.onnx.rules import translate
from con2em_jax.onnx.session import Session
from con2em_jax.onnx.tracing import trace
from con2em_jax.runtime import console

LOGITS = "logits"
TOLERANCE = 1e-3
_MOST_REAL = 16

Answers = Mapping[str, Any]  # by the output's name


def onnx_file(model: Model, real: Sequence[Picture] = ()) -> bytes:
    """Returns the file of `model.forward`, from uint8 [n, H, W, 3] to its logits and any unknown score, for any n.

    It is checked on made-up pictures, and on the first few that are `real`.
    """
    with tempfile.TemporaryDirectory() as scratch:  # so that the made-up pictures stay out of the feature store
        network = dataclasses.replace(model.network, cache=Path(scratch) if model.network.encoder.is_int8 else None)
        return _checked_file(dataclasses.replace(model, network=_in_float32(network)), real[:_MOST_REAL])


def _checked_file(model: Model, real: Sequence[Picture]) -> bytes:
    network = model.network

    def forward(pixels: jax.Array) -> Answers:
        with jax.disable_jit(network.is_ensemble):  # which writes out the loop over its members
            return _named(model.forward(pixels))

    pixels = np.stack([*probe.pictures(network.image_size), *(picture.pixels for picture in real)])
    pixels = pixels[: network.head.test_batch or None]  # one query, at most
    about = {"classes": model.classes, "image_size": network.image_size, "shrink_side": model.reading.shrink_side}
    metadata = {key: json.dumps(value) for key, value in (about | {"least_confidence": model.least_confidence}).items()}
    content = translate(trace(forward, pixels[0]), metadata, network.encoder.is_int8 and not network.is_ensemble)

    with jax.default_matmul_precision("highest"):  # a GPU's usual products are rougher than the tolerance
        ours = _named(model.outputs([Picture(picture, str(index)) for index, picture in enumerate(pixels)]))
    batches = [pixels] if network.head.test_batch else [pixels, pixels[:1]]  # ARM's answers depend on the batch
    difference = max(_checked_difference(theirs, ours) for theirs in _in_onnxruntime(content, batches))
    console.note(f"onnxruntime gives our answers to within {difference:.1e}.")
    return content


def _in_float32(network: Network) -> Network:
    """Widens the activations, since onnxruntime's CPU kernels take no bfloat16. The weights are float32 already."""
    encoder = network.encoder
    if encoder.precision != "bfloat16":
        return network
    console.note("The ONNX file computes in float32, so it differs from `predict` by the rounding of bfloat16.")
    widened = dataclasses.replace(encoder, module=encoder.module.clone(dtype="float32"))
    return dataclasses.replace(network, encoder=widened)


def _named(outputs: Outputs) -> Answers:
    return {LOGITS: outputs.logits} | ({} if outputs.unknown is None else {"unknown": outputs.unknown})


def _in_onnxruntime(content: bytes, batches: Sequence[np.ndarray]) -> list[Answers]:
    try:
        return list(map(Session(content), batches))
    except Exception as error:  # its errors share no base class
        raise _refusal(f"cannot run this model ({first_line(error)})") from error


def _checked_difference(theirs: Answers, ours: Answers) -> float:
    """Returns the largest difference from as many of our answers as they have. Raises if it is too large."""
    differences = []
    for name, found in theirs.items():
        expected = ours[name][: len(found)]
        # A score grows without bound for pictures as foreign as these, and its rounding with it.
        scale = 1 if name == LOGITS else np.maximum(np.abs(expected), 1)
        differences.append(difference := float(np.max(np.abs(found - expected) / scale)))
        if not difference <= TOLERANCE:
            raise _refusal(f"differs from our `{name}` by {difference:.2g}, where {TOLERANCE:g} is allowed")
    return max(differences)


def _refusal(fault: str) -> UserError:
    return UserError(f"onnxruntime {fault}. Nothing was written. Export it without --onnx.")
