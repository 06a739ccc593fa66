"""What an export found and checked."""

import dataclasses
import html
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

_MOST_ROWS = 12


@dataclass
class Tensor:
    name: str
    dtype: str
    shape: list[int | str | None] | None

    @classmethod
    def of(cls, value: ir.Value) -> Tensor:
        dims = (
            None
            if value.shape is None
            else [d if isinstance(d, int) else d.value for d in value.shape]
        )
        return cls(value.name or "", value.dtype.numpy().name if value.dtype else "?", dims)

    def type(self) -> str:
        dims = (
            "..."
            if self.shape is None
            else ", ".join("?" if d is None else str(d) for d in self.shape)
        )
        return f"{self.dtype}[{dims}]"


@dataclass
class Finding:
    """A condition or a loop in the model's code, and what became of it."""

    text: str
    line: str
    became: str


@dataclass
class Comparison:
    sizes: dict[str, int]
    max_error: float


@dataclass
class Report:
    exporter: str = "torch_onnx_ext"
    opset: int = 0
    nodes: int = 0
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    branches: list[Finding] = field(default_factory=list)
    loops: list[Finding] = field(default_factory=list)
    conditions: list[Finding] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    unvaried: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    runtime: str | None = None

    @property
    def verified(self) -> bool:
        return bool(self.comparisons)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def describe(self, model: ir.Model) -> None:
        graph = model.graph
        self.opset = model.opset_imports.get("", 0)
        self.nodes = sum(node.op_type != "Constant" for node in graph.all_nodes())
        self.inputs = [Tensor.of(value) for value in graph.inputs if value.const_value is None]
        self.outputs = list(map(Tensor.of, graph.outputs))

    def to_dict(self) -> dict[str, Any]:
        ranges = {name: list(bounds) for name, bounds in self.ranges.items()}
        return dataclasses.asdict(self) | {"ranges": ranges, "verified": self.verified}

    def _headline(self) -> str:
        count = len(self.comparisons)
        checked = (
            f"agrees with PyTorch on {count} input{'s' * (count > 1)} in {self.runtime}"
            if count
            else "not verified"
        )
        return f"{self.exporter}: opset {self.opset}, {self.nodes} nodes, {checked}"

    def _sections(self) -> dict[str, list[tuple[str, ...]]]:
        def sizes(comparison: Comparison) -> str:
            return (
                ", ".join(f"{name}={size}" for name, size in comparison.sizes.items()) or "static"
            )

        sections: dict[str, list[Any]] = {
            "Inputs": [(t.name, t.type()) for t in self.inputs],
            "Outputs": [(t.name, t.type()) for t in self.outputs],
            "Axes": [
                (
                    name,
                    f"{low} or more" if high is None else f"{low} to {high}",
                    "could not be varied" * (name in self.unvaried),
                )
                for name, (low, high) in self.ranges.items()
            ],
            "Branches": list(map(dataclasses.astuple, self.branches)),
            "Loops": list(map(dataclasses.astuple, self.loops)),
            "Conditions": list(map(dataclasses.astuple, self.conditions)),
            "Checked": [(sizes(c), f"max error {c.max_error:.2g}") for c in self.comparisons],
            "Notes": [(note,) for note in self.notes],
            "Time": [(", ".join(f"{stage} {s:.2f} s" for stage, s in self.seconds.items()),)]
            * bool(self.seconds),
        }
        return {title: rows for title, rows in sections.items() if rows}

    def __str__(self) -> str:
        lines = [self._headline()]
        for title, rows in self._sections().items():
            shown = rows[:_MOST_ROWS]
            widths = [max(map(len, column)) for column in zip(*shown)]
            lines += [
                title,
                *(
                    "  " + "  ".join(map(str.ljust, row, widths, strict=False)).rstrip()
                    for row in shown
                ),
            ]
            lines += [f"  and {len(rows) - len(shown)} more"] * (len(rows) > len(shown))
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{html.escape(self._headline())}</b></p><table>"]
        for title, rows in self._sections().items():
            for index, row in enumerate(rows):
                cells = "".join(
                    f'<td style="text-align:left">{html.escape(cell)}</td>' for cell in row
                )
                parts.append(f"<tr><th>{title * (index == 0)}</th>{cells}</tr>")
        return "".join(parts) + "</table>"
