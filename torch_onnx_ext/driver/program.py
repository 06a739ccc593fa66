"""What an export returns."""

from typing import Any

import onnx_ir as ir
import torch

from ..errors import ArgumentError
from ..report import Report
from ..signature.example import Example
from ..verification.verifier import cast_feed


class Program(torch.onnx.ONNXProgram):
    """An ``ONNXProgram`` with a ``report``. Call it like the model, or with flat tensors."""

    def __init__(self, model: ir.Model, report: Report, example: Example) -> None:
        super().__init__(model, None)
        self.report, self._example = report, example

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            values = self._example.values_of(args, kwargs)
        except ArgumentError:
            inputs = [str(v.name) for v in self.model.graph.inputs if v.const_value is None]
            rest = inputs[len(args) :]
            if len(args) > len(self.model.graph.inputs) or kwargs.keys() != set(rest):
                raise
            values = [*args, *(kwargs[name] for name in rest)]
        else:
            given = {*kwargs, *list(self._example.arguments)[: len(args)]}
            self._example.require_same_constants(
                args, kwargs, lambda path: len(path) == 1 and path[0] in given
            )
        names = [str(value.name) for value in self.model.graph.inputs]
        feed = cast_feed(dict(zip(names, map(torch.as_tensor, values))), self.model.graph)
        return super().__call__(*feed.values())
