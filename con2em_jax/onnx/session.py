"""Runs an ONNX file on the CPU."""

import os

import numpy as np

from con2em_jax.onnx.graph import INPUT

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime, once started, reports its use to Microsoft

import onnxruntime


class Session:
    """Answers one batch on one core. Threads may share it, and one for each core is faster than dividing a batch."""

    def __init__(self, content: bytes, batch_size: int | None = None) -> None:
        """If every batch will have the same `batch_size`, the shapes are worked out once."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # so that a step reuses the buffers that are still in the cache
        options.log_severity_level = 4  # its errors are raised too
        if batch_size:
            options.add_free_dimension_override_by_name("n", batch_size)
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def __call__(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the outputs by name."""
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, {INPUT: batch}), strict=True))
