"""A frozen encoder in front of its store: it encodes only the pictures that it has never seen."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from con2em_jax.base.errors import UserError
from con2em_jax.base.text import counted, slug
from con2em_jax.encoders.description import Encoder
from con2em_jax.encoders.precision import widen
from con2em_jax.features import probe
from con2em_jax.features.store import FeatureStore
from con2em_jax.onnx.rules import translate
from con2em_jax.onnx.session import Session
from con2em_jax.onnx.tracing import trace
from con2em_jax.runtime import console, privacy, threads
from con2em_jax.runtime.devices import Devices, few_images_at_once, gather
from con2em_jax.runtime.memory import explain_exhaustion
from con2em_jax.runtime.programs import Partial
from con2em_jax.storage import code
from con2em_jax.storage.cache_contents import FEATURES, tidy_hourly

_PROBE = "probe.f32"  # in a store's folder: the features of the probe's pictures
PIECE = 192  # pictures in a transaction, and so the most that a kill can cost


class Extractor:
    """Gives the features of whole, unaugmented pictures. Concurrent processes share the work."""

    def __init__(self, encoder: Encoder, variables: Mapping[str, Any], cache: Path, microbatch: int = 0) -> None:
        self.encoder, self._variables = encoder, variables
        self._devices, self._share = Devices.local_only(), few_images_at_once(microbatch)
        self.batch_size = self._devices.count * self._share
        # One batch leaves a CPU's cores idle between its products. Several devices must take their batches in turn.
        is_one_cpu = jax.default_backend() == "cpu" and self._devices.count == 1
        self._batches_at_once = 2 if is_one_cpu and not microbatch else 1
        self._area = privacy.area_of(cache, FEATURES)

    @functools.cached_property
    def store(self) -> FeatureStore:
        """Finds the store of the encoder with these weights which does to the probe's pictures what this one does.

        Probing compiles the encoder, which stored features would spare. So one of ours, whose code is all known, is
        probed only once for each state of that code.
        """
        encoder, name = self.encoder, _store_name(self.encoder, self._variables)
        label, certificate = f"{encoder.name} at {encoder.preprocessing.size} pixels", f"probed-{probe.SOFTWARE}"
        folders = sorted(self._area.glob(f"{name}-{'[0-9a-f]' * 8}"))  # one for each behaviour
        for folder in folders:
            if (folder / certificate).exists():
                return FeatureStore(folder, label)

        probed = self.probed.tobytes()
        agreeing = next(filter(self._agrees_with, folders), None)
        # A new one is named after its probe, so that processes which start together choose the same.
        store = FeatureStore(agreeing or self._area / f"{name}-{hashlib.sha256(probed).hexdigest()[:8]}", label)
        if not agreeing:  # a store keeps its first probe, so that small changes can't add up
            store.keep_file(_PROBE, probed)
        if encoder.family:
            store.keep_file(certificate, b"")
        return store

    @functools.cached_property
    def probed(self) -> np.ndarray:
        """Returns the features [4, F] of the probe's pictures."""
        return np.nan_to_num(self._run(probe.pictures(self.encoder.preprocessing.size))).astype("<f4")

    def features(
        self, digests: Sequence[str], load: Callable[[int], np.ndarray], workers: int = 1, quiet: bool = False
    ) -> np.ndarray:
        """Returns [n, F] for the pictures with these digests. `load(i)` gives the ith one, uint8 [H, W, 3]."""
        index_of = {digest: index for index, digest in enumerate(digests)}
        found = self.store.read(index_of)
        tidy_hourly(self._area)
        missing = [digest for digest in index_of if digest not in found]
        if missing and not quiet:
            console.note(f"Encoding {counted(len(missing), 'image')}. The feature store has {len(found):,} more.")

        with console.progress(None, "Encoding", total=len(missing), unit="image", smoothing=0.05, disable=quiet) as bar:
            for piece in self.store.claim_each(threads.pieces(missing, PIECE)):
                found |= self.store.read(piece)  # another process may have got there first
                if due := [digest for digest in piece if digest not in found]:
                    images = threads.ahead(load, [index_of[digest] for digest in due], workers)
                    made = dict(zip(due, self._encode(images), strict=True))
                    self.store.write(made)
                    found |= made
                bar.update(len(piece))
        return np.stack([found[digest] for digest in digests])

    def _agrees_with(self, folder: Path) -> bool:
        with contextlib.suppress(OSError, ValueError):  # its probe is missing or damaged
            stored = np.frombuffer((folder / _PROBE).read_bytes(), "<f4").reshape(self.probed.shape)
            return probe.agree(stored, self.probed, self.encoder.precision)
        return False

    def _encode(self, images: Iterable[np.ndarray]) -> np.ndarray:
        features = self._run(images)
        if not np.isfinite(features).all():
            raise UserError("The encoder's features are not finite. Check model.weights and model.dtype.")
        return features

    def _run(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Encodes images that are each uint8 [H, W, 3], to [n, F]."""
        if self.encoder.is_int8:
            with ThreadPoolExecutor(threads.count_workers(0)) as pool:
                return np.stack(list(pool.map(self._in_int8, images)))

        places, program = self._devices.places(self.batch_size), self._program

        def encode(batch: list[np.ndarray]) -> np.ndarray:
            padded = np.stack(batch)[np.minimum(places, len(batch) - 1)]
            return np.asarray(program(self._devices.distribute(padded)), np.float32)[: len(batch)]

        with explain_exhaustion(self._share), ThreadPoolExecutor(self._batches_at_once) as pool:
            return np.concatenate(list(pool.map(encode, threads.pieces(images, self.batch_size))))

    @functools.cached_property
    def _in_int8(self) -> Callable[[np.ndarray], np.ndarray]:
        """The function from one image to its features [F]. XLA's products of integers are too slow for it."""
        session = Session(onnx_encoder(self.encoder, self._variables), batch_size=1)
        return lambda image: session(image[None])["features"][0]

    @functools.cached_property
    def _program(self) -> Callable[[jax.Array], jax.Array]:
        program = self.encoder.with_compiler_options(pmap_encoder(self.encoder, self._devices, self.batch_size))
        return functools.partial(program, self._devices.replicate(self._variables))


def onnx_encoder(encoder: Encoder, variables: Mapping[str, Any]) -> bytes:
    """Returns the ONNX file from uint8 pixels [n, H, W, 3] to "features" [n, F]."""

    def features(pixels: jax.Array) -> dict[str, jax.Array]:
        return {"features": encoder.features(jax.tree.map(jnp.asarray, variables), encoder.preprocessing(pixels))}

    return translate(trace(features, probe.pictures(encoder.preprocessing.size)[0]), {}, encoder.is_int8)


def pmap_encoder(encoder: Encoder, devices: Devices, batch_size: int) -> Any:
    """Returns the program from the variables and uint8 pixels [devices, b, H, W, 3] to features [batch_size, F]."""
    return devices.pmap(Partial(_features, encoder, batch_size))


def _features(encoder: Encoder, size: int, variables: Any, pixels: jax.Array) -> jax.Array:
    return gather(widen(encoder.features(variables, encoder.preprocessing(pixels))), size, axis=0)


def _store_name(encoder: Encoder, variables: Mapping[str, Any]) -> str:
    """Ends in a hash of the encoder's description, its weights, and a user's code without its imports."""
    users_code = None if encoder.family else code.meaning(encoder.name)
    digest = hashlib.sha256(json.dumps([encoder.as_json(), users_code], sort_keys=True).encode())
    for _, array in sorted(traverse_util.flatten_dict(variables).items()):
        digest.update(np.ascontiguousarray(array).data)
    name = slug(encoder.name) if encoder.family else "own"  # a user's file may be renamed
    return f"{name}-{encoder.preprocessing.size}px-{digest.hexdigest()[:24]}"
