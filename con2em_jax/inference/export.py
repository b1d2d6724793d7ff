"""Writes a model in forms that need no work directory: for us, timm or transformers, JAX alone, and ONNX."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.config import user_code
from con2em_jax.config.defaults import FREE_SETTINGS, SETTINGS, defaults, flatten
from con2em_jax.encoders.naming import FLAX
from con2em_jax.inference.from_export import load_export
from con2em_jax.inference.from_run import load_run, visit
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.predictor import encoder_variables
from con2em_jax.inference.solved import Origin, load_solved, saved
from con2em_jax.runtime import console
from con2em_jax.storage import exports, models
from con2em_jax.storage.formats import Content
from con2em_jax.storage.identity import Identity

_MOST_SERIALIZED = 2**31 - 2**24  # bytes of weights: FlatBuffers' limit, less room for the program


def export(
    workdir: PathLike,
    out: PathLike | None = None,
    step: int | None = None,
    *,
    method: PathLike | None = None,
    backbone: PathLike | None = None,
    onnx: bool = False,
) -> Path:
    """Exports a run's model to the folder `out`, by default `export` in the work directory, and returns that.

    It holds a serialized `jax.export` function, up to 2 GB. Unless the model needs a file of yours, it also holds the
    weights and their description, which timm or transformers load too if they have such a model. With `onnx` it holds
    `model.onnx` too, which takes the extra of that name. The other arguments are those of `restore`.

    It replaces an earlier export of the same run or fit, and refuses a folder that holds another model's.
    """
    path = files.local(workdir)
    folder = files.local(out) if out else path / "export"
    origin = Origin.read(path) if models.is_model(path) else visit(path)
    exports.earlier_index(folder)  # to refuse it before the slow part
    if onnx:
        _onnx_writer()  # likewise
    if isinstance(origin, Origin):
        model, source, rehearsal = load_solved(path, step, backbone), origin.source, origin.rehearsal
    else:
        model, source, rehearsal = load_run(path, origin, step, method, backbone), _source_of_run(origin), None

    with exports.claim(folder) as earlier:
        if earlier and earlier["source"] != source:
            # An export that names no source is taken for that of the work directory which it lies in.
            is_at_home = earlier["source"] is None and folder.resolve().parent == path.resolve()
            if not (is_at_home or _loses_nothing(folder, earlier, model)):
                raise UserError(
                    f"{folder} holds the export of another model, which was left alone. Choose another --out, or delete"
                    " that folder."
                )
        write_export(model, folder, onnx, source, rehearsal)
    return folder


def _source_of_run(identity: Identity) -> str:
    """The same for every step of a run, however far it is continued, and wherever it is moved."""
    usual, free = defaults(SETTINGS), FREE_SETTINGS | {"train.steps"}
    chosen = {
        key: value for key, value in flatten(identity.config).items() if key not in free and value != usual.get(key)
    }
    return models.mark_of(chosen, identity.weights_sha256, identity.data["fingerprint"])


def _loses_nothing(folder: Path, index: Content, model: Model) -> bool:
    """Whether the export in `folder` answers as `model` does, or names no source and can no longer answer at all."""
    size = model.network.image_size
    if (index["classes"], index["image_size"]) != (model.classes, size):
        return False
    pixels = np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)
    noise = [model.load(Image.fromarray(pixels))]
    try:
        exported = load_export(folder).logits(noise)
    except UserError:
        return index["source"] is None
    return np.allclose(exported, model.logits(noise), rtol=1e-4, atol=1e-4)


def write_export(
    model: Model,
    folder: Path,
    onnx: bool = False,
    source: str | None = None,
    rehearsal: Mapping[str, float] | None = None,
) -> None:
    """Writes the model's files. `source` and `rehearsal` are as in an `Origin`."""
    network = model.network
    assert isinstance(network, Network)
    encoder, head = network.encoder, network.head
    about = {
        "classes": model.classes,
        "step": model.step,
        "image_size": network.image_size,
        "shrink_side": model.reading.shrink_side,
        "reading": model.reading.rule,
        "pixel_range": model.reading.pixel_range,
        "scales": model.reading.scales,
        "test_batch": head.test_batch,
        "temperature": model.temperature,
        "network": None,
        "source": source,
        "rehearsal": rehearsal,
    }
    own_files = list(filter(user_code.is_file, [encoder.name, head.method]))
    contents = {}
    if sum(leaf.nbytes for leaf in jax.tree.leaves(network.variables)) <= _MOST_SERIALIZED:
        with user_code.blaming(Path(own_files[0] if own_files else "The export")):
            contents[exports.FUNCTION] = _serialize(model, network)
    elif own_files:
        raise UserError(
            "With code of yours an export is a JAX function, which holds 2 GB. Predict from the run instead."
        )
    else:
        console.note(f"A JAX function holds 2 GB, and this model is larger. So {exports.FUNCTION} is not written.")
    if not own_files:
        contents |= _torch_files(model, network) or {exports.FLAX_WEIGHTS: saved(FLAX.tensors(network.variables))}
        about["network"] = {
            "encoder": encoder.as_json(),
            "weights": exports.TORCH_WEIGHTS if exports.TORCH_WEIGHTS in contents else exports.FLAX_WEIGHTS,
            "head": {"method": head.method, "batch_size": head.batch_size} if head.method else None,
            "frozen": network.cache is not None,
        }
        if model.cells:
            contents[exports.CELLS] = saved(model.cells._asdict())
    if onnx:
        contents[exports.ONNX] = _onnx_writer()(model)
    exports.write(folder, about, contents)


def _onnx_writer() -> Callable[[Model], bytes]:
    try:
        from con2em_jax.inference.onnx.file import onnx_file
    except ImportError as error:
        raise UserError(
            f"Writing ONNX takes the extra `onnx` ({error}). Install it: pip install 'con2em-jax[onnx]'."
        ) from error
    return onnx_file


def _torch_files(model: Model, network: Network) -> dict[str, bytes]:
    """By file name. Empty unless the model is a plain head on an encoder that timm or transformers has."""
    family, takes_rgb = network.encoder.family, len(network.encoder.preprocessing.mean) == 3
    is_plain = not (network.head.method or network.encoder.is_layered or network.is_ensemble)
    if not (family and family.publish and takes_rgb and is_plain):
        return {}
    naming, head = family.namings[0], network.variables["params"]["head"]
    tensors = naming.tensors(encoder_variables(network.variables)) | {
        # Calibration is linear, so it can be folded into the head, and their softmax is then calibrated too.
        f"{naming.head}.weight": model.calibrated(naming.to_theirs(head["kernel"])),
        f"{naming.head}.bias": model.calibrated(head["bias"]),
    }
    published = family.publish(network.encoder, model.classes, tensors)
    if published is None:
        return {}
    configs = {name: f"{json.dumps(content, indent=2)}\n".encode() for name, content in published.configs.items()}
    return {exports.TORCH_WEIGHTS: saved(published.tensors), **configs}


def _serialize(model: Model, network: Network) -> bytes:
    """uint8 [n, H, W, 3] → logits [n, K], for any n, with the weights and the preprocessing inside."""

    def logits(pixels: jax.Array) -> jax.Array:
        return model.forward(pixels).logits

    size = network.image_size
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
