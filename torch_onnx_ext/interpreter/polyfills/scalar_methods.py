"""The methods of Python's and numpy's scalars, for a symbolic one."""

import math

import numpy as np

from ..values import Value


class ScalarMethods:
    """``self`` is the scalar, and never an instance of this class."""

    real = numerator = property(lambda self: self)

    def item(self: Value) -> Value:
        return float(self) if isinstance(self, float) else int(self)

    def astype(self: Value, dtype: Value) -> Value:
        return np.dtype(dtype).type(self)

    def is_integer(self: Value) -> Value:
        return self == math.floor(self)

    def bit_length(self: Value) -> Value:
        magnitude = abs(self)
        length = math.floor(math.log2(max(magnitude, 1)))
        # The logarithm of a large integer just below a power of two rounds up.
        return length - (float(magnitude) < 2.0**length) * (magnitude > 0) + min(magnitude, 1)

    def __index__(self: Value) -> Value:
        return self

    def __int__(self: Value) -> Value:
        return int(self)

    def __float__(self: Value) -> Value:
        return float(self)
