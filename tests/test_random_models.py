"""Both tools preserve random models of every dtype, with Loop and If, as onnxruntime runs them."""

import collections
import itertools
import random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper
from test_inference import assert_dimensions_hold, feeds, parse, session

from torch_onnx_ext.support import runtime
from torch_onnx_ext.tools import infer_shapes, simplify

DTYPES = [
    getattr(TensorProto, name)
    for name in """FLOAT DOUBLE FLOAT16 BFLOAT16 FLOAT8E4M3FN FLOAT8E5M2 INT4 UINT4 INT8 UINT8 INT16
    UINT16 INT32 UINT32 INT64 UINT64 BOOL STRING""".split()
]
INT64, FLOAT, BOOL = TensorProto.INT64, TensorProto.FLOAT, TensorProto.BOOL
POINTS = [{"n": n, "m": m} for n, m in [(0, 2), (1, 1), (2, 3), (3, 0), (5, 2)]]


class Tensor(NamedTuple):
    name: str
    dtype: int
    rank: int


class ModelGenerator:
    """Tries random steps, and keeps those after which onnxruntime still loads the model."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.opset = self.rng.choice([13, 17, 19, 21, 23])
        self.nodes, self.depth = [], 0
        self.names = (f"v{index}" for index in itertools.count())

    def generate(self):
        x, dtype = Tensor("x", FLOAT, 2), self.rng.choice(DTYPES)
        for index in range(self.rng.randint(3, 9)):
            node_count = len(self.nodes)
            result = self.cast(x, dtype) if index == 0 else self.add_step(x)
            try:
                session(self.make_model(result))
                x = result
            except runtime.ERRORS:
                del self.nodes[node_count:]
        return self.make_model(x)

    def make_model(self, result):
        """numpy cannot receive every dtype, so numbers are returned as doubles."""
        dtype = result.dtype if result.dtype == TensorProto.STRING else TensorProto.DOUBLE
        nodes = [*self.nodes, helper.make_node("Cast", [result.name], ["y"], to=dtype)]
        x = helper.make_tensor_value_info("x", FLOAT, ["n", "m"])
        graph = helper.make_graph(
            nodes, "g", [x], [helper.make_tensor_value_info("y", dtype, None)]
        )
        imports = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=imports, ir_version=11)

    def emit(self, op, *inputs, **attrs):
        self.nodes.append(helper.make_node(op, inputs, [name := next(self.names)], **attrs))
        return name

    def emit_constant(self, value, dtype=INT64):
        array = np.array(value).astype(str).astype(object) if dtype == TensorProto.STRING else value
        array = np.array(array).astype(helper.tensor_dtype_to_np_dtype(dtype))
        return self.emit("Constant", value=onnx.numpy_helper.from_array(array))

    def emit_size(self):
        return self.emit(
            "Gather", self.emit("Shape", "x"), self.emit_constant(self.rng.randrange(2))
        )

    def emit_condition(self):
        return self.emit("Less", self.emit_size(), self.emit_constant(self.rng.randrange(4)))

    def cast(self, x, dtype):
        return Tensor(self.emit("Cast", x.name, to=dtype), dtype, x.rank)

    def add_step(self, x):
        steps = [self.add_cast, self.add_operand, self.add_unary, self.add_layout] * 2
        steps += [self.add_expand, self.add_where, self.add_size_arithmetic, self.add_split]
        steps += [self.add_if, self.add_loop] * (self.depth < 2)
        return self.rng.choice(steps)(x)

    def add_cast(self, x):
        # A float that an integer dtype cannot hold has no defined conversion.
        numbers = self.cast(x, INT64)
        small = self.emit("Mod", numbers.name, self.emit_constant(7))
        is_integer = helper.tensor_dtype_to_np_dtype(x.dtype).kind in "iub"
        source = x if is_integer else numbers._replace(name=small)
        return self.cast(source, self.rng.choice(DTYPES))

    def make_operand(self, x):
        """A constant that broadcasts to ``x``, possibly through an expansion or a reshape."""
        operand = self.emit_constant(self.rng.randrange(3), x.dtype)
        if (kind := self.rng.randrange(3)) == 0:
            return self.emit("Expand", operand, self.emit("Shape", x.name))
        return self.emit("Unsqueeze", operand, self.emit_constant([0])) if kind == 1 else operand

    def add_operand(self, x):
        op = self.rng.choice("Add Sub Mul Min Max And Or Equal Less".split())
        dtype = BOOL if op in ("Equal", "Less") else x.dtype
        return Tensor(self.emit(op, x.name, self.make_operand(x)), dtype, x.rank)

    def add_unary(self, x):
        op = self.rng.choice("Neg Abs Not Sign Relu Identity Floor".split())
        return x._replace(name=self.emit(op, x.name))

    def add_where(self, x):
        condition = self.rng.choice([self.emit_condition(), self.emit_constant(True, BOOL)])
        condition = self.rng.choice([condition, self.emit("Not", condition)])
        return x._replace(name=self.emit("Where", condition, x.name, self.make_operand(x)))

    def add_expand(self, x):
        shape = self.emit_constant([self.rng.randint(1, 2), *[1] * x.rank])
        return Tensor(self.emit("Expand", x.name, shape), x.dtype, x.rank + 1)

    def add_layout(self, x):
        rng, axis = self.rng, self.rng.randrange(x.rank)
        match rng.randrange(6):
            case 0:
                name = self.emit("Unsqueeze", x.name, self.emit_constant([axis]))
                return Tensor(name, x.dtype, x.rank + 1)
            case 1:
                return Tensor(self.emit("Flatten", x.name, axis=axis), x.dtype, 2)
            case 2:
                return Tensor(self.emit("Reshape", x.name, self.emit_constant([-1])), x.dtype, 1)
            case 3:
                return x._replace(name=self.emit("Concat", x.name, x.name, axis=axis))
            case 4:
                bounds = [self.emit_constant([i]) for i in (rng.randrange(2), 99, axis)]
                return x._replace(name=self.emit("Slice", x.name, *bounds))
        order = rng.sample(range(x.rank), x.rank)
        return x._replace(name=self.emit("Transpose", x.name, perm=order))

    def add_split(self, x):
        """Swaps two slices that tile a static axis."""
        row = self.emit("Unsqueeze", x.name, self.emit_constant([0]))
        rows = self.emit("Concat", row, self.emit("Identity", row), axis=0)
        parts = [
            self.emit("Slice", rows, *(self.emit_constant([i]) for i in (start, start + 1, 0)))
            for start in (1, 0)
        ]
        return Tensor(self.emit("Concat", *parts, axis=0), x.dtype, x.rank + 1)

    def add_size_arithmetic(self, x):
        """Large factors make it wrap around or round."""
        rng = self.rng
        dtype = rng.choice([INT64, TensorProto.INT32, TensorProto.UINT8, FLOAT, TensorProto.DOUBLE])
        value = self.cast(Tensor(self.emit_size(), INT64, 0), dtype)
        factors = [3, 201, 16777215, 1103515245, *[2**62 + 1] * (dtype == INT64)]
        for op in ("Mul", rng.choice(["Add", "Sub", "Mul"])):
            factor = rng.choice(factors[:2] if dtype == TensorProto.UINT8 else factors)
            value = value._replace(
                name=self.emit(op, value.name, self.emit_constant(factor, dtype))
            )
        remainder = self.emit("Mod", self.cast(value, INT64).name, self.emit_constant(3))
        repeats = self.emit(
            "Expand", self.emit("Add", remainder, self.emit_constant(1)), self.emit_constant([1])
        )
        repeats = self.emit("Concat", repeats, self.emit_constant([1] * (x.rank - 1)), axis=0)
        return x._replace(name=self.emit("Tile", x.name, repeats))

    def make_subgraph(self, x, inputs=(), make_extra_outputs=lambda: ([], [])):
        outer_nodes, self.nodes, self.depth = self.nodes, [], self.depth + 1
        while (result := self.add_step(x))[1:] != x[1:]:
            self.nodes.clear()
        before, after = make_extra_outputs()
        outputs = [*before, helper.make_tensor_value_info(result.name, x.dtype, None), *after]
        graph = helper.make_graph(self.nodes, next(self.names), inputs, outputs)
        self.nodes, self.depth = outer_nodes, self.depth - 1
        return graph

    def add_if(self, x):
        branches = {name: self.make_subgraph(x) for name in ("then_branch", "else_branch")}
        return x._replace(name=self.emit("If", self.emit_condition(), **branches))

    def add_loop(self, x):
        rng, declare = self.rng, helper.make_tensor_value_info
        index, condition, carried, final, stacked = itertools.islice(self.names, 5)
        shape = rng.choice([[], [1]])
        inputs = [declare(index, INT64, shape), declare(condition, BOOL, shape)]
        inputs.append(declare(carried, x.dtype, None))

        def make_extra_outputs():
            below_limit = self.emit("Less", index, self.emit_constant(1))
            proceed = rng.choice([below_limit, self.emit("Identity", condition)])
            item = self.emit("Cast", index, to=x.dtype)
            return [declare(proceed, BOOL, shape)], [declare(item, x.dtype, shape)]

        body = self.make_subgraph(x._replace(name=carried), inputs, make_extra_outputs)
        limit = self.emit("Min", self.emit_size(), self.emit_constant(2))
        start = rng.choice([self.emit_condition(), self.emit_constant(True, BOOL)])
        node = helper.make_node("Loop", [limit, start, x.name], [final, stacked], body=body)
        self.nodes.append(node)
        return rng.choice([x._replace(name=final)] * 2 + [Tensor(stacked, x.dtype, 1 + len(shape))])


def compare_tools(model, points):
    """Returns the number of points at which the original runs."""
    original, expected_outputs = session(model), []
    for sizes in points:
        inputs = {name: np.abs(array) for name, array in feeds(model, sizes).items()}
        try:
            expected_outputs.append((sizes, inputs, original.run(None, inputs)[0]))
        except runtime.ERRORS:
            continue
    for tool in (simplify, infer_shapes) if expected_outputs else ():
        result = tool(model)
        runner = session(result)
        for sizes, inputs, expected in expected_outputs:
            (actual,) = runner.run(None, inputs)
            np.testing.assert_array_equal(actual, expected, f"{tool} at {sizes}", strict=True)
            assert_dimensions_hold(result, sizes, {"y": expected})
    return len(expected_outputs)


def test_random_models_of_every_dtype():
    op_counts, dtypes, run_count = collections.Counter(), set(), 0
    for seed in range(200):
        model = ModelGenerator(seed).generate()
        run_count += compare_tools(model, POINTS)
        op_counts.update(node.op_type for node in model.graph.node)
        dtypes.update(node.attribute[0].i for node in model.graph.node if node.op_type == "Cast")
    assert run_count > 800 and min(op_counts["If"], op_counts["Loop"]) > 20
    assert dtypes == set(DTYPES)


def generate_window_model(seed):
    rng = random.Random(seed)
    op = rng.choice(["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
    kernel, stride = rng.randint(1, 4), rng.randint(1, 4)
    attrs = {"strides": [stride], "dilations": [rng.choice([1, 1, 2])], "kernel_shape": [kernel]}
    auto_pad = rng.choice(["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    if auto_pad in ("", "NOTSET") or rng.random() < 0.2:
        attrs["pads"] = [rng.randrange(kernel), rng.randrange(kernel)]
    if op == "ConvTranspose":
        attrs["output_padding"] = [rng.randrange(stride)]
        attrs |= {"output_shape": [rng.randint(1, 9)]} if rng.random() < 0.2 else {}
    elif op != "Conv":
        attrs["ceil_mode"] = rng.randrange(2)
    text = ", ".join(f"{name} = {value}" for name, value in attrs.items())
    operands = "x, w" if op.startswith("Conv") else "x"
    return parse(
        f"""g (float[b, 1, n] x, float[1, 1, {kernel}] w) => (int64[3] y)
        {{ z = {op}<auto_pad = "{auto_pad}", {text}>({operands})  y = Shape(z) }}""",
        rng.choice([19, 22]),
    )


def test_random_windows():
    points, run_count = [{"b": b, "n": n} for b in (0, 1) for n in range(9)], 0
    for seed in range(200):
        model = generate_window_model(seed)
        try:
            session(model)
        except runtime.ERRORS:
            continue
        run_count += compare_tools(model, points)
    assert run_count > 1500
