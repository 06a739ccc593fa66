"""Inferred dimensions, against the shapes that onnxruntime computes."""

import random
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from torch_onnx_ext.tools import infer_shapes

OPSETS = (11, 13, 14, 18, 23)
END = 2**63 - 1
POINTS = [(0, 0), (0, 3), (3, 0), (1, 1), (1, 4), (4, 1), (2, 2), (2, 5), (6, 3), (7, 8), (12, 6)]
INPUTS = {"x": ("n", "m"), "y": ("n", 4, "m"), "z": ("m",), "w": (2, 1, 6)}


class Tensor(NamedTuple):
    name: str
    rank: int


def typed(name, dtype=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, dtype, shape)


class RandomGraph:
    """Float tensors, and sizes computed from their shapes. It need not run at every size."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.opset = self.rng.choice(OPSETS)
        self.nodes, self.count, self.depth = [], 0, 0
        self.tensors = [Tensor(name, len(shape)) for name, shape in INPUTS.items()]

    def model(self):
        for _ in range(self.rng.randint(2, 6)):
            self.tensors.append(self.step(self.pick()))
        results = dict.fromkeys([self.tensors[-1], self.rng.choice(self.tensors[len(INPUTS) :])])
        outputs = [typed(t.name) for t in results] + [typed(self.size(2), TensorProto.INT64)]
        inputs = [typed(name, shape=shape) for name, shape in INPUTS.items()]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs)
        imports = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def op(self, op, *inputs, outputs=1, **attrs):
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attrs))
        return self.rng.choice(names)

    def const(self, value, dtype=np.int64):
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def with_axes(self, op, x, axes, since=13, **attrs):
        if self.opset < since:
            return self.op(op, x, axes=axes, **attrs)
        return self.op(op, x, self.const(axes), **attrs)

    def pick(self):
        return self.tensors[-1] if self.rng.random() < 0.6 else self.rng.choice(self.tensors)

    def axis(self, rank):
        return self.rng.randrange(-rank, rank)

    def dim(self, x, axis):
        return self.op("Gather", self.op("Shape", x.name), self.const([axis]))

    def size(self, depth=1):
        """An int64 tensor of shape [1]."""
        rng, kind = self.rng, self.rng.randrange(8)
        if depth == 0 or kind == 0:
            x = self.pick()
            if rng.random() < 0.1:
                total = self.op("ReduceSum", self.op("Sign", x.name), keepdims=0)
                return self.op("Mod", self.op("Cast", total, to=7), self.const([3]))
            return self.dim(x, self.axis(x.rank))
        a = self.size(depth - 1)
        b = self.size(depth - 1) if rng.random() < 0.4 else self.const([rng.randint(-2, 4)])
        if kind == 1:
            return self.op(rng.choice(["Div", "Mod"]), a, self.const([rng.choice([2, 3, -2])]))
        if kind == 2:
            scale = self.const(rng.choice([0.5, 1.5, 2, 3, 0.1, 0.7, -2]), np.float32)
            real = self.op(rng.choice(["Mul", "Div", "Add"]), self.op("Cast", a, to=1), scale)
            return self.op("Cast", self.op(rng.choice(["Floor", "Ceil", "Identity"]), real), to=7)
        if kind == 3:
            return self.op("Where", self.test(), a, b)
        if kind == 4:
            return self.op(rng.choice(["Neg", "Abs"]), a)
        return self.op(rng.choice(["Add", "Sub", "Mul", "Min", "Max"][: self.opset - 8]), a, b)

    def test(self):
        other = self.size(0) if self.rng.random() < 0.3 else self.const([self.rng.randint(0, 3)])
        return self.op(self.rng.choice(["Less", "Greater", "Equal"]), self.size(0), other)

    def join(self, parts):
        return self.op("Concat", *parts, axis=0)

    def step(self, x):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        steps += [self.add_slice, self.add_reshape] * 2
        while (result := self.rng.choice(steps)(x)) is None:
            pass
        return Tensor(*result)

    def add_slice(self, x):
        rng, step = self.rng, self.rng.choice([1, 1, 1, 2, 3, -1, -2])

        def bound(*usual):
            fixed = rng.choice([*usual, *usual, -9, -3, -1, 0, 1, 2, 5, 100])
            return self.size() if rng.random() < 0.4 else self.const([fixed])

        ends = (bound(0), bound(END)) if step > 0 else (bound(-1, END), bound(-END))
        axis = self.const([self.axis(x.rank)])
        return self.op("Slice", x.name, *ends, axis, self.const([step])), x.rank

    def add_reshape(self, x):
        rng = self.rng
        dims = [self.dim(x, axis) for axis in range(x.rank)]
        allow = self.opset >= 14 and rng.random() < 0.3
        kind = rng.randrange(5)
        if kind == 0:
            rng.shuffle(dims)
        elif kind == 1 and x.rank > 1:
            dims[-2:] = [self.op("Mul", *dims[-2:])]
        elif kind == 2 and x.rank < 5:
            dims.insert(rng.randint(0, x.rank), self.const([1]))
        elif kind == 3 and x.rank < 5:
            dims[-1:] = [self.op("Div", dims[-1], self.const([2])), self.const([2])]
        if not allow and rng.random() < 0.3:
            dims[0] = self.const([0])
        if not allow and rng.random() < 0.4:
            dims[self.axis(len(dims))] = self.const([-1])
        attrs = {"allowzero": 1} if allow else {}
        return self.op("Reshape", x.name, self.join(dims), **attrs), len(dims)

    def add_concat(self, x):
        other = self.rng.choice([t for t in self.tensors if t.rank == x.rank] + [x])
        axis = self.axis(x.rank)
        # Zeros of the right shape let the operands differ on the axis, and only there.
        dims = [self.dim(other if i == axis % x.rank else x, i) for i in range(x.rank)]
        second = self.rng.choice([x.name, self.op("ConstantOfShape", self.join(dims))])
        return self.op("Concat", x.name, second, axis=axis), x.rank

    def add_broadcast(self, x):
        other, op = self.rng.choice(self.tensors), self.rng.choice(["Add", "Mul", "Sub", "Max"])
        return self.op(op, x.name, other.name), max(x.rank, other.rank)

    def add_neutral(self, x):
        op, fill = self.rng.choice([("Add", 0), ("Mul", 1), ("Mul", 2)])
        other = self.op("Expand", self.const(fill, np.float32), self.op("Abs", self.size()))
        return self.op(op, x.name, other), x.rank

    def add_expand(self, x):
        dims = [self.rng.choice([self.const([1]), self.dim(x, i)]) for i in range(x.rank)]
        dims[self.axis(x.rank)] = self.rng.choice([dims[0], self.size(0)])
        dims = [self.size(0)] * (x.rank < 4) + dims
        return self.op("Expand", x.name, self.join(dims)), len(dims)

    def add_layout(self, x):
        kind = self.rng.randrange(4)
        if kind == 0 and x.rank < 5:
            return self.with_axes("Unsqueeze", x.name, [self.axis(x.rank + 1)]), x.rank + 1
        if kind == 1:
            return self.op("Flatten", x.name, axis=self.axis(x.rank)), 2
        if kind == 2 and x.rank > 1:
            axes = [self.rng.randrange(x.rank)]
            total = self.with_axes("ReduceSum", x.name, axes)
            return self.with_axes("Squeeze", total, axes), x.rank - 1
        return self.op("Transpose", x.name, perm=self.rng.sample(range(x.rank), x.rank)), x.rank

    def add_pad_or_tile(self, x):
        op, count, plain = self.rng.choice([("Pad", 2 * x.rank, 0), ("Tile", x.rank, 1)])
        amounts = [self.const([plain])] * count
        amounts[self.axis(count)] = self.op("Mod", self.size(), self.const([3]))
        return self.op(op, x.name, self.join(amounts)), x.rank

    def add_split(self, x):
        if self.opset < 13:
            return None
        axis = self.axis(x.rank)
        whole = self.dim(x, axis)
        part = self.op("Div", whole, self.const([self.rng.randint(1, 3)]))
        sizes = self.join([part, self.op("Sub", whole, part)])
        return self.op("Split", x.name, sizes, axis=axis, outputs=2), x.rank

    def add_range(self, x):
        axis, step = self.axis(x.rank), self.rng.choice([1, 1, 2, -1])
        gathers = step > 0 and self.rng.random() < 0.5
        ends = (self.const([0]), self.dim(x, axis)) if gathers else (self.size(), self.size())
        ends = [self.with_axes("Squeeze", end, [0]) for end in ends]
        if not gathers and self.rng.random() < 0.4:
            ends = [self.op("Cast", end, to=1) for end in ends]
            return self.op("Range", *ends, self.const(step * 0.75, np.float32)), 1
        indices = self.op("Range", *ends, self.const(step))
        if gathers:
            return self.op("Gather", x.name, indices, axis=axis), x.rank
        return self.op("Cast", self.op("Add", indices, self.const(2)), to=1), 1

    def add_window(self, x):
        rng, kernel = self.rng, self.rng.randint(1, 3)
        flat = self.with_axes("Unsqueeze", self.op("Flatten", x.name, axis=x.rank - 1), [1])
        attrs = {"strides": [rng.randint(1, 3)], "pads": [rng.randrange(kernel) for _ in "ab"]}
        if rng.random() < 0.2 and kernel >= attrs["strides"][0]:
            attrs = {"strides": attrs["strides"], "auto_pad": rng.choice(["SAME_UPPER", "VALID"])}
        op = rng.choice(["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
        if op.startswith("Conv"):
            return self.op(op, flat, self.const(np.ones((1, 1, kernel)), np.float32), **attrs), 3
        # Runtimes disagree on a window that is larger than its padded input.
        missing = max(kernel - sum(attrs.get("pads", ())), 1)
        flat = self.op("Pad", flat, self.const([0, 0, 0, 0, 0, missing]))
        return self.op(op, flat, kernel_shape=[kernel], ceil_mode=rng.randint(0, 1), **attrs), 3

    def add_selection(self, x):
        kind, axis = self.rng.randrange(4), self.axis(x.rank)
        if kind == 0:
            return self.op("Cast", self.op("NonZero", x.name), to=1), 2
        if kind == 1:
            return self.op("Compress", x.name, self.op("Cast", "z", to=9), axis=axis), x.rank
        if kind == 2:
            return self.op("Unique", x.name), 1
        items = self.op("SplitToSequence", x.name, axis=axis)
        return self.op("ConcatFromSequence", items, axis=self.axis(x.rank)), x.rank

    def add_resize(self, x):
        scales = [1] * (x.rank - 1) + [self.rng.choice([0.5, 1.5, 2, 0.7])]
        empty, scales = self.const([], np.float32), self.const(scales, np.float32)
        return self.op("Resize", x.name, empty, scales), x.rank

    def subgraph(self, x, finish):
        outer = self.nodes, self.tensors
        self.nodes, self.tensors, self.depth = [], [*self.tensors, x], self.depth + 1
        while (result := self.step(x)).rank != x.rank:
            self.nodes.clear()
        inputs, outputs = finish(result.name)
        graph = helper.make_graph(self.nodes, self.name(), inputs, outputs)
        (self.nodes, self.tensors), self.depth = outer, self.depth - 1
        return graph

    def add_if(self, x):
        if self.depth > 1:
            return None
        a, b = (self.subgraph(x, lambda name: ([], [typed(name)])) for _ in "ab")
        return self.op("If", self.test(), then_branch=a, else_branch=b), x.rank

    def add_loop(self, x):
        if self.depth:
            return None
        index, going, carried = self.name(), self.name(), self.name()

        def finish(result):
            if self.rng.random() < 0.5:
                start = self.with_axes("Unsqueeze", index, [0])
                result = self.op("Slice", result, start, self.const([END]), self.const([-1]))
            inputs = [typed(index, 7, ()), typed(going, 9, ()), typed(carried)]
            return inputs, [typed(self.op("Identity", going), 9, ()), typed(result)]

        body = self.subgraph(Tensor(carried, x.rank), finish)
        trips = self.with_axes("Squeeze", self.op("Mod", self.size(), self.const([3])), [0])
        return self.op("Loop", trips, self.const(True, bool), x.name, body=body), x.rank


def session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def feeds(model, sizes):
    rng = np.random.default_rng(0)
    found = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        found[value.name] = rng.integers(-9, 10, shape).astype(dtype)
    return found


def runs(model):
    """The sizes at which onnxruntime runs the model, with every tensor of its main graph."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:], exposed.graph.value_info[:]
    names = [name for node in model.graph.node for name in node.output]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    refusals = (errors.Fail, errors.InvalidArgument, errors.RuntimeException, errors.NotImplemented)
    try:
        runner = session(exposed)
    except refusals:
        return
    for n, m in POINTS:
        sizes = {"n": n, "m": m}
        inputs = feeds(model, sizes)
        try:
            tensors = inputs | dict(zip(names, runner.run(None, inputs)))
        except refusals:
            continue
        if not any(infers_beside_zero(node, tensors) for node in model.graph.node):
            yield sizes, tensors


def infers_beside_zero(node, tensors):
    """The standard gives -1 no meaning there, though onnxruntime picks one."""
    if node.op_type != "Reshape":
        return False
    return 0 in np.array(tensors[node.output[0]].shape)[tensors[node.input[1]] != -1] and (
        -1 in tensors[node.input[1]]
    )


def assert_dimensions_hold(model, sizes, tensors):
    for value in (*model.graph.value_info, *model.graph.output):
        tensor = value.type.tensor_type
        if value.name not in tensors or not tensor.HasField("shape"):
            continue
        actual = tensors[value.name].shape
        assert len(tensor.shape.dim) == len(actual), value.name
        for dim, size in zip(tensor.shape.dim, actual):
            try:
                claimed = eval(dim.dim_param, dict(sizes)) if dim.dim_param else dim.dim_value
            except NameError:
                continue
            assert claimed == size, f"{value.name}: {dim.dim_param or claimed}, {actual}, {sizes}"


def check_dimensions(seed):
    model = RandomGraph(seed).model()
    annotated, count = infer_shapes(model), 0
    for sizes, tensors in runs(model):
        assert_dimensions_hold(annotated, sizes, tensors)
        count += 1
    return count


def test_random_graphs():
    assert sum(map(check_dimensions, range(250))) > 1000


def parse(source, opset=18, functions=""):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} {source} {functions}")


def dimensions(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Concat<axis=0>(x, x)", ["2*n", "m"]),
        ("y = Slice(x, zero, far, one)", ["n", "min(m, 512)"]),
        ("y = Slice(x, zero, end, one, two)", ["n", "(m + 1)//2"]),
        ("s = Size(x) t = Mul(s, one) y = Reshape<allowzero=1>(x, t)", ["m*n"]),
        ("y = NonZero(x)", [2, "nonzero_0"]),
    ],
)
def test_dimensions_are_readable_expressions(nodes, expected):
    constants = {"zero": 0, "one": 1, "two": 2, "far": 512, "end": END}
    declared = ", ".join(f"int64[1] {name} = {{{value}}}" for name, value in constants.items())
    model = parse(f"g (float[n, m] x) => (float[] y) <{declared}> {{ {nodes} }}")
    assert dimensions(infer_shapes(model).graph.output[0]) == expected


def test_a_loop_that_never_breaks_runs_its_count():
    model = parse("""g (float[n] x) => (float[] y) <bool yes = {1}> { count = Size(x)
        y = Loop(count, yes) <body = step (int64 i, bool going) => (bool still, float[] item)
            { still = Identity(going)  item = Cast<to=1>(i) }> }""")
    assert dimensions(infer_shapes(model).graph.output[0]) == ["n"]


def test_attention_scores_span_all_keys():
    source = """g (float[b, 2, q, 8] x, float[b, 2, k, 8] y) => (float[] scores)
        { out, , , scores = Attention(x, y, y) }"""
    assert dimensions(infer_shapes(parse(source, 23)).graph.output[0]) == ["b", 2, "q", "k"]
