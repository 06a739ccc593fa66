"""The public error and warning, and the signals that the stages exchange."""


class ExportError(RuntimeError):
    """The file would not give PyTorch's answer, so nothing was written."""


class ExportWarning(UserWarning):
    """The file was written, with a limit that its user should know."""


class UntranslatableError(ExportError):
    """The model calls operators that have no ONNX form at the chosen opset."""


class UntraceableError(UntranslatableError):
    """The model runs eagerly, and its example's path cannot be captured."""


class SpecializedAxisError(ExportError):
    """The file would be right at only one size of the dynamic ``axis``."""

    def __init__(self, message: str, axis: object = None) -> None:
        super().__init__(message)
        self.axis = axis


class Unsupported(Exception):
    """One translation does not cover these arguments; another may."""


class ArgumentError(ExportError, ValueError):
    """An argument of the call is wrong."""


class MissingFolderError(ExportError, FileNotFoundError):
    """The folder to write into does not exist."""
