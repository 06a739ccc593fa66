"""Python code that the interpreter runs in place of C code. None of it is called natively."""
