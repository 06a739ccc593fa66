"""Symbolic execution of CPython bytecode with state merging. It imports no torch."""
