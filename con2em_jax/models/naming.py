"""How timm and transformers name and lay out our encoders' variables. A key is a path below a collection."""

import numpy as np

_NORM_TENSORS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_DINOV2 = {
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "patch_kernel": "embeddings.patch_embeddings.projection.weight",
    "patch_bias": "embeddings.patch_embeddings.projection.bias",
    "norm": "layernorm",
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    "output": "attention.output.dense",
    **{f"fc{i}": f"mlp.fc{i}" for i in (1, 2)},
    **{f"scale{i}": f"layer_scale{i}.lambda1" for i in (1, 2)},
    "kernel": "weight",
    "scale": "weight",
}


def from_torch(tensor: np.ndarray) -> np.ndarray:
    """PyTorch's kernels are [out, in] and [out, in, height, width], and ours [..., in, out]."""
    return tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T if tensor.ndim == 2 else tensor


def to_torch(array: np.ndarray) -> np.ndarray:
    return array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T if array.ndim == 2 else array


def dinov2_name(*key: str) -> str:
    """("block3", "fc1", "kernel") is encoder.layer.3.mlp.fc1.weight."""
    return ".".join(_DINOV2.get(part, part.replace("block", "encoder.layer.")) for part in key)


def timm_resnet_name(*key: str) -> str:
    """("stage0_block1", "conv2", "mean") is layer1.1.bn2.running_mean."""
    if key[0] == "stem":
        conv, norm = "conv1", "bn1"
    else:
        stage, block = _position(key[0])
        layers = ("downsample.0", "downsample.1") if key[1] == "shortcut" else (key[1], key[1].replace("conv", "bn"))
        conv, norm = (f"layer{stage + 1}.{block}.{layer}" for layer in layers)
    return _tensor_name(conv, norm, key[-1])


def transformers_resnet_name(*key: str) -> str:
    """("stage0_block1", "conv2", "mean") is encoder.stages.0.layers.1.layer.1.normalization.running_mean."""
    if key[0] == "stem":
        prefix = "embedder.embedder"
    else:
        stage, block = _position(key[0])
        layer = "shortcut" if key[1] == "shortcut" else f"layer.{int(key[1].removeprefix('conv')) - 1}"
        prefix = f"encoder.stages.{stage}.layers.{block}.{layer}"
    return _tensor_name(f"{prefix}.convolution", f"{prefix}.normalization", key[-1])


def _position(block: str) -> tuple[int, int]:
    stage, index = block.removeprefix("stage").split("_block")
    return int(stage), int(index)


def _tensor_name(conv: str, norm: str, variable: str) -> str:
    return f"{conv}.weight" if variable == "kernel" else f"{norm}.{_NORM_TENSORS[variable]}"
