"""Bytecode, lowered to one small instruction set, and its control flow."""
