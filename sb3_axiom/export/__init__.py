"""Models as files for production: ONNX and C to act, and safetensors to store with no pickle."""

from sb3_axiom.export.c import export_c
from sb3_axiom.export.exporters import Exporter, export_model
from sb3_axiom.export.onnx_file import export_onnx, to_onnx
from sb3_axiom.export.safetensors_file import load_safetensors, save_safetensors

__all__ = ["Exporter", "export_c", "export_model", "export_onnx", "load_safetensors", "save_safetensors", "to_onnx"]
