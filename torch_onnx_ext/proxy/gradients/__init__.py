"""Derivatives inside forward: a tape of operators, and PyTorch's formulas run on proxies."""
