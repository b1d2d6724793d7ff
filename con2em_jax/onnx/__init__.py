"""Translates a JAX function to ONNX, and runs that in onnxruntime. Exports use it, and so does an encoder in int8."""
