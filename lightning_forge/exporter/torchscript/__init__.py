"""The two tracers that are built on TorchScript, which torch is removing: 2.16 has only the ONNX exporter left.

When no supported torch has them, this folder goes, with `formats/torchscript.py` and the last of ONNX's `TRACERS`.
"""
