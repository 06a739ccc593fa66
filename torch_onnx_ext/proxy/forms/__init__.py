"""Torch calls that are not one operator on tensors, restated as interpreted calls that are."""
