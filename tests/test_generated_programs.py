"""Random programs of loops, handlers, generators and containers, exported without verification."""

import random
import re

import torch
from support import assert_agrees, export, session_of

PRELUDE = """
import collections, contextlib, dataclasses, torch

Pair = collections.namedtuple("Pair", "left right")
LAYERS = (lambda v: v.sin(), lambda v: v * 0.5, lambda v: v.flip(0))

@dataclasses.dataclass
class Box:
    item: object
    count: int = 0

@contextlib.contextmanager
def count_entries(box):
    box.count += 1
    try:
        yield box
    finally:
        box.count += 2

def iterate_positive(rows):
    for row in rows:
        if row[0] > 0:
            yield row

def model(x, s):
    a, b, c, m, n = x.sum(0), x.mean(0).cos(), x[0].clone(), 0, 1
    e, kept, box, maybe, table = s.tolist(), [], Box(c * 2), None, {"key": a * 2}
    queue, seen = collections.deque([b * 2], maxlen=3), set()

    def increment():
        nonlocal n
        n = (n + 1) % 7
        return n
"""
RESULT = """
    stacked = torch.stack(kept).sin().sum(0) if kept else 0
    state = box.item + table["key"] + queue[-1] + len(queue) + len(seen) + box.count % 5
    return a + b * 2 + c * 3 + stacked + state * 0.3 + m * 0.1 + n * 0.01
"""
# T is a tensor variable, N a number variable, K a constant and I an index into the switches.
STATEMENTS = [
    *["T = (T + T * K / 7).sin()"] * 4,
    *["T = T", "T = T + N * 0.37", "N = K", "N = (N + e[I]) % 5", "N = increment()"],
    *["kept.append(T * 0.5)", "box.item = T.cos()", "T = T * 0.7 + box.item", "maybe = T * 2"],
    *["T = T if maybe is None else maybe * 0.3", "T.mul_(0.9)", "T[:1] = T[1:2] * 0.5"],
    *["T = LAYERS[e[I] % 3](T)", "T, T = Pair(T, T)[::-1]", "table['key'] = T.tanh()"],
    *["queue.append(T * 0.1)", "T = T + queue[0]", "seen.add(e[I] % 2)"],
    "T = T + sum(row.sin() for row in iterate_positive(x))",
    "T = T + torch.stack([row * index for index, row in enumerate(x)]).mean(0).sin()",
]
TESTS = ["e[I] > 1", "len(x) % K == 1", "len(x) > K", "x[-1, 0] > 0", "N > K", "e[I] in seen"]
# A line that ends in a colon is followed by a block; LOOP marks a block that may break.
COMPOUNDS = [
    *[["if TEST:"]] * 2,
    ["if TEST and not TEST:", "elif TEST:", "else:"],
    ["for _ in range(e[I]):LOOP"],
    ["for _ in range(len(x)):LOOP", "else:"],
    ["for c in iterate_positive(x * 2):LOOP"],
    ["match e[I]:\n    case 0:", "    case 1 | 2 if TEST:", "    case _:"],
    ["try:\n    T = T * (1 / e[I])\nexcept ZeroDivisionError:", "else:"],
    ["try:\n    if TEST: raise KeyError(f'{len(x)}')\nexcept LookupError:", "finally:"],
    ["with count_entries(box):"],
]


def write_program(generator):
    def expand(text):
        choices = {"T": "abc", "N": "mn", "K": "2345", "I": "0123", "TEST": TESTS}
        pattern = r"\b(T|N|K|I|TEST)\b"
        return re.sub(pattern, lambda match: expand(generator.choice(choices[match[0]])), text)

    def write_block(depth, count, is_in_loop):
        for _ in range(count):
            if depth < 2 and generator.random() < 0.4:
                for header in generator.choice(COMPOUNDS):
                    lines = expand(header.removesuffix("LOOP")).splitlines()
                    yield from lines
                    may_jump = header.endswith("LOOP") or is_in_loop and header != "finally:"
                    indent = " " * (8 if "case" in header else 4)
                    body = write_block(depth + 1, generator.randint(1, 2), may_jump)
                    yield from (indent + line for line in body)
            elif is_in_loop and generator.random() < 0.2:
                yield expand(f"if TEST: {generator.choice(['break', 'continue'])}")
            else:
                yield expand(generator.choice(STATEMENTS))

    return "\n".join([PRELUDE, *(f"    {line}" for line in write_block(0, 6, False)), RESULT])


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("programs")))


def test_program_matches_pytorch(seed):
    source, names = write_program(random.Random(seed)), {}
    exec(compile(source, f"program_{seed}.py", "exec", dont_inherit=True), names)
    print(source)
    torch.manual_seed(seed)
    session = session_of(export(names["model"], ["t 3", "4:counts"], {"t": 4}, verify=False))
    for length in [*range(1, 8)] * 4:
        assert_agrees(session, names["model"], (torch.randn(length, 3), torch.randint(4, (4,))))
