"""Tensors that are not plain dense ones: quantized, sparse, and subclasses with overrides."""
