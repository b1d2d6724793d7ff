"""The peer onnxruntime: an encoder's float32 file, after one call of that library's dynamic quantisation to int8."""

import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.worker import Workload
from con2em_jax.encoders.catalog import describe, find_encoder
from con2em_jax.features.extraction import onnx_encoder
from con2em_jax.onnx.graph import INPUT
from con2em_jax.onnx.session import onnxruntime


def encode(weights: str, images: int) -> Workload:
    """Goes from pixels to features on all cores, a picture at a time, which is faster there than batches."""
    from onnxruntime.quantization import quantize_dynamic

    encoder = find_encoder("auto", description=describe(weights))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        exact, rounded = Path(scratch, "float32.onnx"), Path(scratch, "int8.onnx")
        exact.write_bytes(onnx_encoder(encoder, encoder.pretrained(encoder.locate(weights))))
        quantize_dynamic(exact, rounded, op_types_to_quantize=["MatMul"], per_channel=True)
        session = onnxruntime.InferenceSession(rounded, options)
    pixels = np.random.default_rng(0).integers(256, size=(images, 1, 224, 224, 3), dtype=np.uint8)
    return lambda: len([session.run(None, {INPUT: picture}) for picture in pixels])
