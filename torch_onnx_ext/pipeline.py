"""The stages of an export, in order."""

import contextlib
import itertools
import os
import sys
import traceback
import warnings

from . import files
from .driver.exclusive import ONE_AT_A_TIME, exclusive
from .driver.program import Program
from .driver.request import Request
from .driver.stages import Export
from .driver.stock import export_with_stock, needs_stock_tracer
from .errors import ExportError, ExportWarning, UntranslatableError
from .verification.verifier import Mismatch


def export(request: Request) -> Program:
    # The lock covers the warning too, which another thread's export would silence.
    with files.staged(request.f) as staging, ONE_AT_A_TIME:
        with exclusive(), contextlib.closing(Export(request, staging)) as job:
            try:
                program = (
                    export_with_stock(job, False)
                    if needs_stock_tracer(request)
                    else _export_captured(job)
                )
            except UntranslatableError as error:
                job.check_names()  # a misspelt key is the more basic fault
                if request.dynamo is not None or request.dtype is not None:
                    raise
                program = export_with_stock(job, True, error)
        lines = request.warnings + request.describe_training_submodules(program.model)
        if lines := lines + job.warnings:  # before publishing: a filter may make it an error
            warnings.warn("\n".join(lines), ExportWarning, stacklevel=_levels_to_caller())
        staging.publish()
    if request.verbose:
        print(program.report)
    return program


def _levels_to_caller() -> int:
    folder = os.path.dirname(__file__)
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + sum(
        1 for _ in itertools.takewhile(lambda f: f.f_code.co_filename.startswith(folder), frames)
    )


def _export_captured(job: Export) -> Program:
    job.runner.add_changing_numbers()
    announces_export = True
    while True:
        capture = job.capture(announces_export)
        model = job.write(capture)
        depends_on_values = any(check.depends_on_values for check in capture.checks)
        job.save(model, depends_on_values)
        if depends_on_values:
            job.require_example_passes(model, capture)
        try:
            job.verify(model, capture)
        except Mismatch as mismatch:
            # Code that asks whether it is being exported may have taken a path with another result.
            if not capture.depends_on_announcement:
                raise ExportError(f"{mismatch}\nNothing was written.") from None
            announces_export = False
        else:
            return Program(model, job.report, job.example)
