"""With no proxies, the interpreter gives CPython's results, exceptions and heap.

These tests need neither torch nor onnxruntime, so they run on every supported CPython release.
"""

import bisect
import collections
import colorsys
import contextlib
import copy
import dataclasses
import difflib
import functools
import heapq
import itertools
import random
import textwrap

import pytest

from torch_onnx_ext.control_flow.graph import PredicatedGraph
from torch_onnx_ext.control_flow.result import SourceLocation
from torch_onnx_ext.interpreter.machine import Interpreter
from torch_onnx_ext.interpreter.values import PathEnded


def run_natively(function, args):
    args = copy.deepcopy(args)
    try:
        return repr(function(*args)), repr(args)
    except Exception as error:
        return type(error)


def run_interpreted(function, args):
    interpreter = Interpreter(PredicatedGraph(18))
    with interpreter.enter_session(SourceLocation(__file__, 1)):
        try:
            return repr(interpreter.call(function, args)), repr(args)
        except PathEnded:
            failures = [
                n.attrs["failure"] for n, _ in interpreter.graph.nodes if "failure" in n.attrs
            ]
            assert len(interpreter.uncaught) == 1, failures
            return type(interpreter.uncaught[0][1])


def assert_matches_cpython(function, *args):
    before = repr(args)
    assert run_interpreted(function, args) == run_natively(function, args)
    assert repr(args) == before


def chain_iterators(items):
    pairs = enumerate(zip(items, map(abs, items), itertools.count()), 2)
    return [(index, *rest) for index, rest in pairs], functools.reduce(max, filter(None, items))


def store_iterator(items):
    class Holder:
        def __init__(self, source):
            self.source = source

    iterator = iter(items)
    holder = Holder(iterator)
    return next(holder.source), next(iterator)


def drive_generator(items):
    def accumulate():
        total = 0
        for item in items:
            total += yield total + item
        yield from (total, -total)

    generator = accumulate()
    return [next(generator), *(generator.send(item) for item in items), *generator]


def handle_exceptions(items):
    for divisor in list(items):
        try:
            with contextlib.suppress(KeyError):
                items.append({1: 12}[12 // divisor % 3])
        except ZeroDivisionError as error:
            items.append(type(error).__name__)
        else:
            continue
        finally:
            items.append(None)
    return items[99]


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0


def match_patterns(items):
    results = []
    for subject in (items, {"a": 1, "b": 2}, Point(3), "text", None):
        match subject:
            case [first, *rest] if first:
                results.append((first, rest))
            case {"a": value, **rest}:
                results.append((value, rest))
            case Point(x, y=0):
                results.append(x)
            case str() | None:
                results.append(f"{subject!r:>8}")
    return results


def mutate_containers(items):
    window, counts = collections.deque(maxlen=3), collections.defaultdict(int)
    for item in items:
        window.append(item)
        counts[item % 2] += item
    items[1:3] = sorted({*items}, key=lambda item: -item)
    return window, dict(counts), collections.Counter(items).most_common(2)


def call_standard_library(items):
    heapq.heapify(items)
    bisect.insort(items, 4)
    return (
        textwrap.wrap("one two three four five", 9),
        difflib.SequenceMatcher(None, items, items[::-1]).get_opcodes(),
        colorsys.rgb_to_hls(0.2, 0.4, 0.9),
    )


@pytest.mark.parametrize(
    "function",
    [
        chain_iterators,
        store_iterator,
        drive_generator,
        handle_exceptions,
        match_patterns,
        mutate_containers,
        call_standard_library,
    ],
)
def test_constructs(function):
    assert_matches_cpython(function, [3, 0, -7, 12, 5])


EXPRESSIONS = [
    "a + b",
    "a // (b % 5 + 1)",
    "a % b",
    "len(items) - a",
    "items[a % 7]",
    "table.get(a % 3, b)",
    "(a if a < b <= 9 else b)",
    "(a and b or 3)",
    "sum(item % 4 for item in items)",
    "max([a, *items][:3])",
    "(lambda c=a: c - b)()",
]
STATEMENTS = ["a = {}", "b -= {}", "items.append({})", "table[b % 3] = {}", "a, b = b, {}"]
BLOCKS = [
    ("if ({}) % 2:", "else:"),
    ("for b in range(({}) % 4):", "else:"),
    ("for a, b in enumerate(items[:({}) % 3]):",),
    ("try:", "except IndexError:", "finally:"),
    ("try:", "except (ArithmeticError, LookupError):", "else:"),
    ("with suppress(ZeroDivisionError):",),
]


def generate_block(generator, depth, is_in_loop):
    for _ in range(generator.randint(1, 3)):
        expression = generator.choice(EXPRESSIONS)
        if depth and generator.random() < 0.6:
            for header in generator.choice(BLOCKS):
                yield header.format(expression)
                is_loop = is_in_loop or header.startswith("for")
                yield from (f"    {line}" for line in generate_block(generator, depth - 1, is_loop))
        elif is_in_loop and generator.random() < 0.2:
            yield f"if ({expression}) % 3: {generator.choice(['break', 'continue', 'return a'])}"
        else:
            yield generator.choice(STATEMENTS).format(expression)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("seed", range(200))
def test_generated_programs(seed):
    lines = [*generate_block(random.Random(seed), 3, False), "return a, b"]
    namespace = {"suppress": contextlib.suppress, "__name__": "generated"}
    exec("\n    ".join(["def program(a, b, items, table):", *lines]), namespace)
    assert_matches_cpython(namespace["program"], seed % 7, seed % 5, [4, 1, 6, 2, 9], {0: 8})
