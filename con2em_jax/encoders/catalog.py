"""The encoders that a config can name. To add a family, give it a file and list it here."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.config import user_code
from con2em_jax.encoders import clip, convnext, dinov2, mnist, resnet, siglip, user_encoder, vit
from con2em_jax.encoders.description import IMAGENET_MEAN, IMAGENET_STD, Encoder, Family, Preprocessing
from con2em_jax.encoders.transformer import Transformer
from con2em_jax.encoders.weights import ModelFiles
from con2em_jax.runtime import console

FAMILIES = {
    family.name: family
    for family in (
        *(resnet.FAMILY, convnext.FAMILY, vit.FAMILY, vit.DISTILLED, dinov2.FAMILY, dinov2.WITH_REGISTERS),
        *(clip.FAMILY, siglip.FAMILY, mnist.FAMILY),
    )
}
BACKBONES = {backbone: family for family in FAMILIES.values() for backbone in family.architectures}
AUTO = "auto"  # the backbone that the weights' own config describes


def find_encoder(
    backbone: str, dtype: str = "float32", image_size: int = 224, inputs: str = "imagenet", description: str = ""
) -> Encoder:
    """Makes the encoder for a `backbone`, which is one of ours, a user's file, or `auto` with what `describe` gave.

    `dtype` is the type of the activations, or for int8 of the dense layers' operands. Parameters are float32, and
    features at least that.
    """
    if dtype == "int8":
        encoder = find_encoder(backbone, "float32", image_size, inputs, description)
        if not has_int8(encoder):
            raise UserError(f"int8 is for our transformers, and {encoder.name} is none. Set model.dtype to float32.")
        return dataclasses.replace(encoder, is_int8=True)
    if backbone == AUTO:
        return _from_description(description, dtype, image_size)
    if family := BACKBONES.get(backbone):
        module, mean, std = family.module(**family.architectures[backbone], dtype=dtype), family.mean, family.std
    elif not user_code.is_file(backbone):
        raise unknown_name("model.backbone", backbone, [*BACKBONES, AUTO])
    elif dtype != "float32":
        raise UserError(f"model.dtype cannot reach into {backbone}. Leave it at float32, and set the type there.")
    else:
        module = user_code.definition(backbone, "ENCODER", nn.Module)
        mean, std = user_encoder.standardisation(backbone) or (IMAGENET_MEAN, IMAGENET_STD)
    if inputs == "red_green":
        mean, std = (0, 0), (1, 1)
    return _check_image_size(Encoder(backbone, module, Preprocessing(image_size, mean, std), family))


def has_int8(encoder: Encoder) -> bool:
    """Tells whether an encoder can run in int8."""
    return bool(encoder.family) and isinstance(encoder.module, Transformer)


def encoder_of(config: ConfigDict) -> Encoder:
    """Makes the encoder that a run's config asks for."""
    model, data = config.model, config.data
    description = (model.description or describe(model.weights)) if model.backbone == AUTO else ""
    return find_encoder(model.backbone, model.dtype, data.image_size, data.inputs, description)


def description_for(model: ConfigDict, stored: ConfigDict | None) -> str:
    """Gives a run's `model.description`. A run that has begun has it in its `stored` config, and needs no weights."""
    if model.backbone != AUTO:
        return ""
    return (stored and stored.model.description) or describe(model.weights)


def describe(weights: str) -> str:
    """Reads the family, architecture and preprocessing from the config of these weights, and gives them as JSON."""
    files = ModelFiles(weights)
    try:
        family, fields = _read_architecture(files)
        if (standardisation := files.standardisation()) is None:
            console.warn(f"{weights} names no mean and std for its images, so they get those usual for {family.name}.")
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(
            f"The config of {weights} is not one of timm or transformers for these weights ({error!r})."
            " Download or save the model again."
        ) from error
    mean, std = standardisation or (family.mean, family.std)
    return json.dumps({"name": files.kind, "family": family.name, "architecture": fields, "mean": mean, "std": std})


def from_json(content: Mapping[str, Any]) -> Encoder:
    """Makes one of our encoders from what `Encoder.as_json` gave. It runs no file."""
    if content["family"] not in FAMILIES:
        raise UserError(f"This release has no encoder of the family {content['family']!r}. Upgrade con2em-jax.")
    family = FAMILIES[content["family"]]
    module = family.module(**_with_tuples(content["architecture"]))
    preprocessing = Preprocessing(**_with_tuples(content["preprocessing"]))
    return Encoder(
        content["name"], module, preprocessing, family, content.get("layered", False), content.get("int8", False)
    )


def check_encoder_settings(model: ConfigDict, image_size: int, inputs: str) -> None:
    """Refuses `model.*` settings that can't make an encoder. It reads no weights, and runs no file."""
    if not model.weights:
        raise UserError("model.weights is empty. Give a Hugging Face name, a local path, or 'none'.")
    if model.dtype == "int8" and not model.frozen:
        raise UserError("An encoder can't learn in int8. Set model.frozen to true, or model.dtype to bfloat16.")
    if user_code.is_file(model.backbone):
        return
    if model.backbone != AUTO:
        family = find_encoder(model.backbone, image_size=image_size).family
        if model.weights != "none" and not (family and family.namings):
            raise UserError(f"The {model.backbone} backbone has no pretrained weights. Set model.weights to 'none'.")
    elif model.weights == "none":
        raise UserError("model.backbone=auto reads the weights' config. Set model.weights to a name or a folder.")
    if model.weights != "none" and inputs != "imagenet":
        raise UserError("Pretrained weights need data.inputs=imagenet. Set that, or set model.weights to 'none'.")


def _read_architecture(files: ModelFiles) -> tuple[Family, dict[str, Any]]:
    for family in FAMILIES.values():
        for pattern, reader in family.readers.items():
            if re.fullmatch(pattern, files.kind):
                files.require(num_channels=3)
                return family, reader(files)
    known = ", ".join(family.name for family in FAMILIES.values() if family.readers)
    raise UserError(
        f"The weights {files.name!r} are of the architecture {files.kind!r}, which we lack. Choose from: {known}."
        " Or bring your own encoder, as docs/encoders.md says."
    )


def _from_description(description: str, dtype: str, image_size: int) -> Encoder:
    try:
        content = json.loads(description)
        preprocessing = {"size": image_size, "mean": content["mean"], "std": content["std"]}
        architecture = content["architecture"] | {"dtype": dtype}
        return _check_image_size(from_json(content | {"architecture": architecture, "preprocessing": preprocessing}))
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"model.description is damaged ({error!r}). Leave it as its run wrote it.") from error


def _check_image_size(encoder: Encoder) -> Encoder:
    smallest = getattr(encoder.module, "smallest_size", 1)
    if encoder.preprocessing.size < smallest:
        raise UserError(f"{encoder.name} needs at least {smallest} pixels. Raise data.image_size.")
    return encoder


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Turns JSON's lists into tuples, so that equal encoders share their compiled programs."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
