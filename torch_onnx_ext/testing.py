"""For users' own test suites."""

import warnings
from typing import TYPE_CHECKING, Any

from .driver.foreign import verify_file
from .errors import ExportError, ExportWarning
from .plugin import export

if TYPE_CHECKING:
    from .report import Report


def assert_exports(
    model: Any, args: Any = (), *, allow_warnings: bool = False, **options: Any
) -> Report:
    """Fails unless the model exports and agrees with PyTorch. Writes no file.

    Takes the options of ``torch_onnx_ext.export``. A runtime check, or an axis that could not be
    varied, fails too unless ``allow_warnings`` is set.
    """
    __tracebackhide__ = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if allow_warnings else "error", ExportWarning)
            program = export(model, args, **options)
        report: Report = getattr(program, "report", None) or verify_file(
            model, args, program, kwargs=options.get("kwargs")
        )
    except (ExportError, ExportWarning) as problem:
        raise AssertionError(str(problem)) from None
    assert report.verified, f"nothing could be compared:\n{report}"
    return report
