"""Compares a file in onnxruntime with eager PyTorch, at the example's sizes and at others."""
