"""Any model, to its folder and back. `fit`, `adapt`, `combine` and `export` all store theirs here."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
from flax import traverse_util
from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.base.replacing import Contents
from con2em_jax.config import user_code
from con2em_jax.data.images.reading import Convention, Reading
from con2em_jax.data.settings import cache_folder
from con2em_jax.encoders.catalog import find_encoder, from_json
from con2em_jax.encoders.description import Encoder
from con2em_jax.encoders.naming import FLAX, Tensors
from con2em_jax.features import probe
from con2em_jax.features.linear import Linear
from con2em_jax.inference.model import Catch, Cells, Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.predictor import Head, encoder_variables, with_encoder
from con2em_jax.inference.serialized import SerializedNetwork
from con2em_jax.methods import METHODS
from con2em_jax.runtime import console
from con2em_jax.storage import code, models
from con2em_jax.storage.formats import Content
from con2em_jax.storage.models import Origin, as_safetensors


def save_model(
    model: Model,
    origin: Origin,
    folder: Path,
    beside: Contents | None = None,
    checked: Mapping[str, bytes] | None = None,
    for_torch: bool = False,
) -> None:
    """Replaces the model in `folder`, all at once. It holds the weights once.

    Args:
      beside: other files to replace with it, such as a report.
      checked: further files of the model itself, which get checksums and go when it is replaced.
      for_torch: whether to name the weights as timm or transformers do, if those have such a model.
    """
    network = model.network
    if isinstance(network, SerializedNetwork):
        contents = {models.FUNCTION: network.content}
        description = {"function": models.FUNCTION, "test_batch": network.head.test_batch}
    elif for_torch and (contents := _torch_files(model)):
        description, model = _describe(network, models.TORCH_WEIGHTS), model.uncalibrated()
    else:
        contents = {models.VARIABLES: as_safetensors(FLAX.tensors(network.variables))}
        description = _describe(network, models.VARIABLES)

    if model.cells:
        contents[models.CELLS] = as_safetensors(model.cells._asdict())
    if model.correction:
        contents[models.CORRECTION] = as_safetensors(model.correction._asdict())
    if network.user_files:
        contents[models.PROBE] = as_safetensors(network.probed())
    about = {
        "classes": model.classes,
        "step": model.step,
        "image_size": network.image_size,
        "temperature": model.temperature,
        "catch": model.catch and model.catch._asdict(),
        "least_confidence": model.least_confidence,
        "reading": {
            key: getattr(model.reading, key)
            for key in ("rule", "shrink_side", "pixel_range", "scales", "minds_channels")
        },
        "network": description,
        **origin._replace(config=origin.config.to_dict())._asdict(),
    }
    models.write(folder, about, {**contents, **(checked or {})}, beside or {})


def load_model(
    folder: Path, config: ConfigDict, method: PathLike | None = None, backbone: PathLike | None = None
) -> Model:
    """Returns the model in `folder`. `config` is its origin's, and the files are as for `restore`."""
    index = models.read_index(folder)
    try:
        network = _load_network(folder, index, config, method, backbone)
        cells, correction = (models.read_tensors(folder, index, name) for name in (models.CELLS, models.CORRECTION))
        return Model(
            classes=index["classes"],
            step=index["step"],
            network=network,
            temperature=index["temperature"],
            reading=_reading(**index["reading"]),
            cells=Cells(**cells) if cells else None,
            correction=Linear(**correction) if correction else None,
            catch=Catch(**index["catch"]) if index.get("catch") else None,
            least_confidence=index.get("least_confidence"),
        )
    except (LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise models.damaged(folder, error) from error


def _describe(network: Network, weights: str) -> Content:
    head = network.head
    return {
        "backbone": network.encoder.name,
        "encoder": network.encoder.as_json(),
        "head": {"method": head.method, "batch_size": head.batch_size} if head.method else None,
        "frozen": network.cache is not None,
        "weights": weights,
    }


def _torch_files(model: Model) -> dict[str, bytes]:
    """Returns the weights and configs by file name, or nothing if neither timm nor transformers has this model.

    The head has the calibration folded in, since those libraries know of none.
    """
    network, head = model.network, model.affine_head()
    encoder, family = network.encoder, network.encoder.family
    is_plain = not (encoder.is_layered or network.is_ensemble) and len(encoder.preprocessing.mean) == 3
    if not (family and family.publish and head and is_plain):
        return {}
    naming = family.namings[0]
    tensors = naming.tensors(encoder_variables(network.variables))
    tensors |= {f"{naming.head}.weight": naming.to_theirs(head.kernel), f"{naming.head}.bias": head.bias}
    if (published := family.publish(encoder, model.classes, tensors)) is None:
        return {}
    configs = {name: f"{json.dumps(content, indent=2)}\n".encode() for name, content in published.configs.items()}
    return {models.TORCH_WEIGHTS: as_safetensors(published.tensors), **configs}


def _from_torch(encoder: Encoder, tensors: Tensors) -> dict[str, Any]:
    """Returns the variables of the network whose weights `_torch_files` wrote."""
    assert encoder.family
    naming, keys = encoder.family.namings[0], traverse_util.flatten_dict(encoder.shapes().variables)
    of_encoder = {key: naming.to_ours(tensors[naming.prefix + naming.name_of(key)]) for key in keys}
    head = {"kernel": naming.to_ours(tensors[f"{naming.head}.weight"]), "bias": tensors[f"{naming.head}.bias"]}
    return with_encoder({"params": {"head": head}}, traverse_util.unflatten_dict(of_encoder))


def _load_network(
    folder: Path, index: Content, config: ConfigDict, method: PathLike | None, backbone: PathLike | None
) -> Network:
    description = index["network"]
    if "function" in description:
        try:
            content = models.read_file(folder, index, models.FUNCTION)
            return SerializedNetwork.of(content, index["image_size"], description["test_batch"]).checked(folder)
        except UserError:
            if not (description := description.get("fallback", {})):
                raise

    encoder, head = _encoder(description, backbone, config.data.inputs), _head(description["head"], method)
    if (tensors := models.read_tensors(folder, index, description["weights"])) is None:
        raise ValueError("its index lists no weights")
    if description["weights"] == models.TORCH_WEIGHTS:
        variables = _from_torch(encoder, tensors)
    else:
        variables = traverse_util.unflatten_dict(tensors, sep="/")
    cache = cache_folder(config.data.cache_dir) if description["frozen"] else None
    network = Network(encoder, head, variables, cache, config.train.microbatch)
    if network.user_files:
        _check_user_code(folder, index, network)
    return network


def _encoder(description: Content, given: PathLike | None, inputs: str) -> Encoder:
    stored = description["encoder"]
    if not user_code.is_file(description["backbone"]):
        return from_json(stored)
    file = user_code.named_again("model.backbone", description["backbone"], given, needed=True)
    encoder = find_encoder(file, image_size=stored["preprocessing"]["size"], inputs=inputs)
    return dataclasses.replace(encoder, is_layered=stored.get("layered", False))


def _head(description: Content | None, given: PathLike | None) -> Head:
    if description is None:
        return Head()
    method = description["method"]
    if user_code.is_file(method):
        method = user_code.named_again("method.name", method, given, needed=True)
    elif method not in METHODS:
        raise UserError(f"This release has no method {method!r}. Upgrade con2em-jax.")
    return Head.of(method, description["batch_size"])


def _check_user_code(folder: Path, index: Content, network: Network) -> None:
    answers = network.probed()  # a file that doesn't fit the weights fails here
    if stored := models.read_tensors(folder, index, models.PROBE):
        probe.check_unchanged(stored, answers, network.user_files, folder, network.encoder.precision)
    elif code.code_hash("", 0, network.encoder.name) != index["encoder_code"]:  # all that format version 1 can tell
        console.warn(f"the code of {network.encoder.name} has changed since this model was made.")


def _reading(
    rule: str, shrink_side: int, pixel_range: list[float] | None, scales: list[list], minds_channels: bool = False
) -> Reading:
    levels = (pixel_range[0], pixel_range[1]) if pixel_range else None
    return Reading(Convention(rule), shrink_side, levels, minds_channels=minds_channels).with_scales(scales)
