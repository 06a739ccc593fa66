"""Puts what the capture found into the report and the warning."""

from collections.abc import Iterable, Sequence

from ..control_flow.result import CaptureResult, ControlFlowRecord
from ..report import Finding, Report
from ..symbolics.context import Settings


def _make_findings(records: Iterable[ControlFlowRecord]) -> list[Finding]:
    rows = dict.fromkeys((record.text, str(record.location), record.became) for record in records)
    return [Finding(*row) for row in rows]


def describe_capture(
    report: Report, capture: CaptureResult, settings: Settings, changed_state: Sequence[str]
) -> list[str]:
    """Fills in the report, and gives the lines of the warning."""
    report.ranges = {atom.args[0]: bounds for atom, bounds in capture.ranges.items()}
    report.branches, report.loops = map(_make_findings, (capture.branches, capture.loops))
    checks = [
        ControlFlowRecord(check.condition, check.location, f"runtime check: {check.reason}")
        for check in capture.checks
    ]
    report.conditions = _make_findings([*checks, *capture.assumptions])
    if narrowed := sorted(settings.in_single_precision):
        report.note(
            f"onnxruntime has no float64 kernel for {', '.join(narrowed)}, "
            "so that is computed in float32."
        )
    if looped := sorted(settings.looped_operators):
        report.note(
            f"ONNX has no operator for {', '.join(looped)}. It is a Loop, which may be slow."
        )
    lines = []
    if announced := dict.fromkeys(check for check in capture.checks if check.is_announced):
        lines.append(
            "The file checks these conditions at runtime, and fails where they do not hold:"
        )
        for check in announced:
            lines += [
                f"{check.condition}, since otherwise {check.reason}",
                *check.location.format_lines(),
            ]
    for reason, location in capture.limits:
        lines += [
            f"The file fails on an index that is out of range: {reason}.",
            *location.format_lines(),
        ]
    if changed_state:
        lines.append(
            f"The model changes {', '.join(changed_state)} when it is called, but the file always "
            "starts from the present value. Pass state_as_io=True to torch_onnx_ext.export "
            "to make the state inputs and outputs."
        )
        report.note(lines[-1])
    return lines
