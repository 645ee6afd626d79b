"""Acting from an exported ONNX file.

This needs only NumPy and onnxruntime. Its imports are relative and stay inside it, so a copy works under any name.
"""

from .exploration import Exploration
from .policy import OnnxPolicy
from .telemetry import disable_telemetry

__all__ = ["Exploration", "OnnxPolicy"]

disable_telemetry()
