"""Python's semantics on proxies. Importing a module registers its operations and intrinsics."""

from . import calls, effects, functions, mappings, operators, sequences, statements, text

__all__ = [
    "calls",
    "effects",
    "functions",
    "mappings",
    "operators",
    "sequences",
    "statements",
    "text",
]
