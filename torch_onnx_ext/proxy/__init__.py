"""Torch calls on proxies: their aten operators, views and mutation, and indexing."""
