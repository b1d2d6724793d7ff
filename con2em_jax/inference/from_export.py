"""A model from an export: from its weights and its description, or else from its serialized function."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from con2em_jax.base.errors import UserError, first_line
from con2em_jax.data.images.reading import Convention, Reading
from con2em_jax.data.settings import cache_folder
from con2em_jax.encoders.catalog import from_json
from con2em_jax.encoders.description import Encoder
from con2em_jax.inference.cells import Cells
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network, Picture, SerializedNetwork
from con2em_jax.inference.predictor import Head, with_encoder
from con2em_jax.methods import METHODS
from con2em_jax.storage import exports
from con2em_jax.storage.formats import Content


def load_export(folder: Path, step: int | None = None) -> Model:
    index = exports.read_index(folder)
    try:
        if step not in (None, index["step"]):
            raise UserError(f"{folder} is an export of step {index['step']} alone. Leave out --step.")
        network, temperature = _network(folder, index)
        cells = _cells(folder, index) if isinstance(network, Network) else None
        return Model(index["classes"], index["step"], network, temperature, _reading(index), cells)
    except (LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"{folder} is damaged ({error!r}). Copy it again, or export the model again.") from error


def _reading(index: Content) -> Reading:
    pixel_range = index["pixel_range"] and tuple(index["pixel_range"])
    return Reading(Convention(index["reading"]), index["shrink_side"], pixel_range).with_scales(index["scales"])


def _cells(folder: Path, index: Content) -> Cells | None:
    if exports.CELLS not in index["checksums"]:
        return None
    return Cells(**safetensors.numpy.load(exports.read_file(folder, index, exports.CELLS)))


def _network(folder: Path, index: Content) -> tuple[Network | SerializedNetwork, float]:
    """And the temperature that it still needs."""
    weights = index["network"] and index["network"]["weights"]
    has_weights = weights in (exports.TORCH_WEIGHTS, exports.FLAX_WEIGHTS) and (folder / weights).is_file()
    # Version 1 recorded neither its weights' checksum nor the encoder's type, so there the function is the more exact.
    if not (has_weights and weights in index["checksums"]):
        try:
            return _from_function(folder, index), 1.0
        except UserError:
            if not has_weights:
                raise
    return _from_weights(folder, index), index["temperature"]


def _from_weights(folder: Path, index: Content) -> Network:
    described = index["network"]
    encoder, head = from_json(described["encoder"]), Head()
    if own := described["head"]:
        if own["method"] not in METHODS:  # which also keeps an export from naming a file to run
            raise UserError(f"This release has no method {own['method']!r}. Upgrade con2em-jax.")
        head = Head.of(own["method"], own["batch_size"])

    tensors = safetensors.numpy.load(exports.read_file(folder, index, described["weights"]))
    if described["weights"] == exports.TORCH_WEIGHTS:
        variables = _from_torch(encoder, tensors, index["temperature"])
    else:
        variables = traverse_util.unflatten_dict(tensors, sep="/")
    return Network(encoder, head, variables, cache_folder() if described["frozen"] else None)


def _from_torch(encoder: Encoder, tensors: dict[str, np.ndarray], temperature: float) -> dict[str, Any]:
    """The head has the temperature folded in, for the libraries that know of none."""
    assert encoder.family
    naming, shapes = encoder.family.namings[0], traverse_util.flatten_dict(encoder.shapes().variables)
    own = {key: naming.to_ours(tensors[naming.prefix + naming.name_of(key)]) for key in shapes}
    weight, bias = tensors[f"{naming.head}.weight"], tensors[f"{naming.head}.bias"]
    head = {"kernel": temperature * naming.to_ours(weight), "bias": temperature * bias}
    return with_encoder({"params": {"head": head}}, traverse_util.unflatten_dict(own))


def _from_function(folder: Path, index: Content) -> SerializedNetwork:
    serialized, size = exports.read_file(folder, index, exports.FUNCTION), index["image_size"]
    try:
        network = SerializedNetwork(
            jax.jit(jax.export.deserialize(bytearray(serialized)).call), size, index["test_batch"]
        )
        network.logits([Picture(np.zeros((size, size, 3), np.uint8), "")])  # JAX reads the program only to run it
    except Exception as error:
        raise UserError(
            f"JAX {jax.__version__} cannot run {folder / exports.FUNCTION} ({first_line(error)}). It promises to load"
            " such a file for six months only. Export the model again from its run: con2em export --workdir=RUN."
        ) from error
    return network
