"""Random programs of many branches are right on every path, though the export runs few."""

import itertools
import random
import re

import pytest
import torch
from support import assert_agrees, export, session_of

PRELUDE = """
class Box:
    item = 1.5

def helper(v, test):
    if test():
        v = v.cos()
    return v * 0.5

def model(x, s):
    a, b, c, m, n = x.sin(), x.cos(), x * 0.5, 0, 1
    e, kept, box, maybe = s.tolist(), [], Box(), None
"""
# T is a tensor variable, N a number variable, K a constant and I an index into the switches.
STATEMENTS = [
    *["T = (T + T * K / 7).sin()"] * 4,
    *["T = T", "T = T + N * 0.37", "N = K", "N += 1", "N = N", "N = e[I] + x.size(0)"] * 2,
    *["kept.append(T)", "T = T + sum(kept)", "box.item = T", "T = T * 0.7 + box.item"],
    *["maybe = T", "T = T if maybe is None else maybe * 0.3", "a.add_(0.3)", "b[:1] = c[:1] * 2"],
    *["T = (T if TEST else T * 0.9) + (T if TEST else 0.3)", "T = T + helper(T, lambda: TEST)"],
]
TESTS = {
    "values": ["s[{i}] > 0", "e[{i}] > 0", "e[{i}] != 0"],
    "sizes": ["x.size({axis}) > K", "x.size({axis}) % {k} == 0", "len(x) > x.size(1) + {i} - 2"],
}
COUNT = 6
HARD_SEEDS = (237, 406, 697, 830, 1744, 2883, 3646)


def program(draw, tests):
    unused = list(range(COUNT))

    def word(text):
        if text == "TEST" and unused:
            i = unused.pop()
            return spelled(draw.choice(tests).format(i=i, axis=i % 2, k=draw.randint(2, 4)))
        choices = {"T": "abc", "N": "mn", "K": "23456789", "I": "012345", "TEST": ["True"]}
        return draw.choice(choices[text])

    def spelled(text):
        return re.sub(r"\b(T|N|K|I|TEST)\b", lambda match: word(match[0]), text)

    def block(depth, count):
        for _ in range(count):
            if depth < 3 and unused and draw.random() < 0.45:
                test = draw.choice([*["TEST"] * 5, "TEST and TEST", "TEST or TEST"])
                for head in (f"if {test}:", "else:")[: 1 + (draw.random() < 0.3)]:
                    yield "    " * depth + spelled(head)
                    yield from block(depth + 1, draw.randint(1, 2))
            else:
                yield "    " * depth + spelled(draw.choice(STATEMENTS))

    return "\n".join([PRELUDE, *block(1, 12), "    return a + b * 2 + c * 3 + m * 0.1 + n * 0.01"])


def pytest_generate_tests(metafunc):
    seeds = {*range(metafunc.config.getoption("programs")), *HARD_SEEDS}
    metafunc.parametrize("seed", sorted(seeds))


@pytest.mark.parametrize("kind", TESTS)
def test_every_path(kind, seed):
    source, names = program(random.Random(seed), TESTS[kind]), {}
    exec(compile(source, f"program_{kind}_{seed}.py", "exec"), names)
    print(source)
    session = session_of(export(names["model"], ["b t", f"{COUNT}:counts"], {"b": 3, "t": 5}))
    sizes = itertools.product(range(1, 13), repeat=2) if kind == "sizes" else [(2, 3)]
    switches = itertools.product((0, 2), repeat=COUNT) if kind == "values" else [[1] * COUNT]
    for size, values in itertools.product(sizes, switches):
        assert_agrees(session, names["model"], (torch.randn(size), torch.tensor(values)))
