"""Acting from an exported ONNX file. This needs NumPy and onnxruntime, and imports neither torch, SB3 nor Gymnasium."""

from sb3_axiom.runtime.policy import OnnxPolicy

__all__ = ["OnnxPolicy"]
