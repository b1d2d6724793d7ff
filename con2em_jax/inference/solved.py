"""A model whose head was solved on a frozen encoder, to its folder and back."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from flax import traverse_util
from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.base.replacing import Contents
from con2em_jax.config import user_code
from con2em_jax.config.defaults import SETTINGS, defaults, flatten, unflatten
from con2em_jax.data.images.reading import Convention, Reading
from con2em_jax.data.settings import cache_folder
from con2em_jax.encoders.catalog import find_encoder, from_json
from con2em_jax.encoders.naming import FLAX, Tensors
from con2em_jax.features import probe
from con2em_jax.inference.cells import Cells
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.predictor import Head, encoder_variables, with_encoder
from con2em_jax.runtime import console
from con2em_jax.storage import code, models
from con2em_jax.storage.formats import Content


class Adapted(NamedTuple):
    """What `adapt` remembers of a site, for the next round. A picture is known by the digest of its pixels."""

    images: str  # the site's folder
    fit: str | None  # the `source` of the model that was adapted, if that was recorded
    pictures: Sequence[str]  # a sample, by which the site is recognised
    labelled: Sequence[str]  # the pictures whose labels the model has learned from, here or at an earlier site
    labels: Mapping[str, str]  # the class names that were given here, by picture
    shares: Mapping[str, float] | None  # as given, by class name
    asked: Mapping[str, str]  # the pictures that a `to_label.csv` has listed, by their paths there


class Origin(NamedTuple):
    """Where a solved model came from."""

    config: ConfigDict  # of its fit
    data: Mapping[str, Any]  # of that too, as `Dataset.describe` gives it
    source: str | None = None  # a mark that the model keeps when it is made again in its folder
    rehearsal: Mapping[str, float] | None = None  # its fit's balanced accuracy "as_it_is" and "labelled"
    adapted: Mapping[str, Any] | None = None  # the fields of an `Adapted`

    @classmethod
    def read(cls, folder: Path) -> "Origin":
        """For use on this machine, which may not have the fit's cache."""
        index = models.read_index(folder)
        try:
            config = unflatten(defaults(SETTINGS) | flatten(index["config"]))
            if not Path(config.data.cache_dir).is_dir():
                config.data.cache_dir = ""
            return cls(config, index["data"], index["source"], index["rehearsal"], index["adapted"])
        except (LookupError, TypeError, AttributeError) as error:
            raise models.damaged(folder / models.INDEX, error) from error


def save_solved(model: Model, origin: Origin, folder: Path, beside: Contents, unadapted: Tensors | None = None) -> None:
    """Replaces the model in `folder` and the files `beside` it, all at once.

    `unadapted` is for `read_unadapted` to give back.
    """
    network = model.network
    assert isinstance(network, Network) and model.cells
    about = {
        "classes": model.classes,
        "temperature": model.temperature,
        "reading": {key: getattr(model.reading, key) for key in ("rule", "shrink_side", "pixel_range", "scales")},
        "encoder": network.encoder.as_json(),
        "encoder_code": _code_hash(network.encoder.name),
        **origin._replace(config=origin.config.to_dict())._asdict(),
    }
    contents = {
        models.ENCODER: saved(FLAX.tensors(encoder_variables(network.variables))),
        models.HEAD: saved(network.variables["params"]["head"] | model.cells._asdict()),
    }
    if user_code.is_file(network.encoder.name):
        assert network.extractor
        contents[models.PROBE] = saved({"features": network.extractor.probed})
    if unadapted:
        contents[models.UNADAPTED] = saved(unadapted)
    models.write(folder, about, contents, beside)


def read_unadapted(folder: Path) -> Tensors | None:
    """The tensors that `adapt` began with, if the model in `folder` keeps them."""
    index = models.read_index(folder)
    if models.UNADAPTED not in index["checksums"]:
        return None
    return safetensors.numpy.load(models.read_file(folder, index, models.UNADAPTED))


def load_solved(
    folder: Path, step: int | None = None, backbone: PathLike | None = None, config: ConfigDict | None = None
) -> Model:
    """`restore`. `config` is its origin's, if that was changed for this machine."""
    if step:
        raise UserError(f"The model in {folder} was solved, and has no steps. Leave out --step.")
    index, config = models.read_index(folder), config or Origin.read(folder).config
    name = user_code.named_again("model.backbone", config.model.backbone, backbone, needed=True)
    try:
        if user_code.is_file(name):
            own = find_encoder(name, image_size=config.data.image_size, inputs=config.data.inputs)
            encoder = dataclasses.replace(own, is_layered=True)
        else:
            encoder = from_json(index["encoder"])
        weights, rest = (
            safetensors.numpy.load(models.read_file(folder, index, file)) for file in (models.ENCODER, models.HEAD)
        )
        head = {"kernel": rest.pop("kernel"), "bias": rest.pop("bias")}
        variables = with_encoder({"params": {"head": head}}, traverse_util.unflatten_dict(weights, sep="/"))
        network = Network(encoder, Head(), variables, cache_folder(config.data.cache_dir), config.train.microbatch)
        model = Model(index["classes"], 0, network, index["temperature"], _reading(**index["reading"]), Cells(**rest))
    except (LookupError, TypeError, ValueError) as error:
        raise models.damaged(folder / models.INDEX, error) from error

    if user_code.is_file(name):
        _check_encoder(folder, index, network)
    return model


def _check_encoder(folder: Path, index: Content, network: Network) -> None:
    """Raises unless the user's file still does what it did when the head was solved, whatever it imports."""
    name = network.encoder.name
    assert network.extractor
    with user_code.blaming(Path(name)):  # a file that doesn't fit the weights fails here
        probed = network.extractor.probed
    if models.PROBE not in index["checksums"]:  # format version 1 can only compare the code, and any edit changes that
        if _code_hash(name) != index["encoder_code"]:
            console.warn(f"the code of {name} has changed since this model was made.")
    elif not probe.agree(safetensors.numpy.load(models.read_file(folder, index, models.PROBE))["features"], probed):
        raise UserError(
            f"{name}, or something that it imports, gives other features than when {folder} was made. Change it back,"
            " or fit again."
        )


def saved(tensors: Tensors) -> bytes:
    in_order = {name: np.require(array, requirements="C") for name, array in tensors.items()}
    return safetensors.numpy.save(in_order, metadata={"format": "pt"})


def _reading(rule: str, shrink_side: int, pixel_range: Any, scales: Any) -> Reading:
    return Reading(Convention(rule), shrink_side, pixel_range and tuple(pixel_range)).with_scales(scales)


def _code_hash(backbone: str) -> str:
    return code.code_hash("", 0, backbone)
