"""Needs the `onnx` extra. It is a folder because fairseq imports every file in `models`."""
