"""Python and aliasing semantics that a capture must reproduce, or else refuse."""

import bisect
import collections
import copy
import enum
import functools
import heapq
import itertools
import math
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_agrees, export, session_of

from torch_onnx_ext import ExportError

MATCHED, REFUSED = [], []
SIZES = [(5, 3), (1, 1), (2, 5), (7, 1), (13, 9), (0, 2), (3, 0)]


def matched(model):
    MATCHED.append(model)


def refused(model):
    REFUSED.append(model)


class Mode(enum.Enum):
    A, B = 1, 2


class Box:
    def __init__(self, value):
        self.value = value


@matched
def run_mask_flag_filter(x, y):
    n = x.shape[0]
    return x[(x > 0) | (n < 3)]


@matched
def run_mask_invert_symbolic_bool(x, y):
    m = y.shape[0]
    return (~((x > 0) & (m > 2))).float()


@matched
def run_mask_and_symbolic_bool(x, y):
    n = x.shape[0]
    return (x > 0) & (n > 2)


@matched
def run_mask_times_symbolic_bool(x, y):
    n = x.shape[0]
    return (x > 0) * (n > 2)


@matched
def run_full_symbolic_bool(x, y):
    n = x.shape[0]
    return torch.full((2,), n > 2)


@matched
def run_where_symbolic_bool(x, y):
    n = x.shape[0]
    return torch.where(x > 0, n > 2, False)


@matched
def run_untaken_range_stop(x, y):
    n = x.shape[0]
    if n > 5:
        return x * range(n).stop
    return x


@matched
def run_untaken_zip_longest(x, y):
    n = x.shape[0]
    if n > 5:
        return x * sum((a * b for a, b in itertools.zip_longest(*[iter([1, 2, 3, 4])] * 2)))
    return x


@matched
def run_untaken_mask_inplace(x, y):
    n = x.shape[0]
    m = y.shape[0]
    a = x > 0
    if n > 5:
        a &= m > 2
    return a


@matched
def run_untaken_range_slice(x, y):
    n = x.shape[0]
    m = y.shape[0]
    if n > 5:
        return y[range(m)[1:]]
    return y


@matched
def run_untaken_masked_fill(x, y):
    n = x.shape[0]
    m = y.shape[0]
    if n > 5:
        return x.masked_fill((x > 0) & (m > 1), 0)
    return x


@matched
def run_caught_range_stop(x, y):
    n = x.shape[0]
    return getattr(range(n), "stop", 0)


@matched
def run_defaultdict_missing_key(x, y):
    d = collections.defaultdict(int)
    for _r in y:
        d = collections.defaultdict(int, a=d["a"] + 1)
    return d["a"] + d["b"]


@matched
def run_defaultdict_factory_lost(x, y):
    d = collections.defaultdict(int)
    for _r in y:
        d = collections.defaultdict(int, a=d["a"] + 1)
    return d.default_factory is None


@refused
def run_tolist_pad_rows(x, y):
    rows = y.tolist()
    for row in rows:
        row.append(0.0)
    return torch.tensor(rows)


@refused
def run_tolist_nested_write_index(x, y):
    rows = y.tolist()
    rows[0][0] = 9.0
    return rows[0][0]


@refused
def run_last_item_after_loop(x, y):
    n = x.shape[0]
    out = []
    h = Box(0)
    for i in range(n):
        h = Box(i)
        out.append(h)
    h.value = 100
    return sum(b.value for b in out)


@refused
def run_previous_list_item(x, y):
    n = x.shape[0]
    out = []
    current = [0]
    for i in range(n):
        current[0] += 10
        current = [i]
        out.append(current)
    return sum(c[0] for c in out)


@refused
def run_skip_self_by_identity(x, y):
    items = [Box(v) for v in x]
    return sum((a.value * b.value for a in items for b in items if a is not b), x.sum())


@refused
def run_unbind_identity(x, y):
    rows = y.unbind(0)
    return sum(1 for r in rows if r is not rows[0])


@refused
def run_unbind_unsqueeze_inplace(x, y):
    rows = list(y.unbind(0))
    rows[0].unsqueeze_(0)
    return rows[0]


@matched
def run_unbind_then_rebind(x, y):
    rows = y.unbind(0)
    y.t_()
    return rows[0]


@matched
def run_split_then_data(x, y):
    parts = x.split(2)
    x.data = x * 2
    return parts[0]


@matched
def run_alias_atleast_1d(x, y):
    a = torch.atleast_1d(x)
    a[0] = 9
    return x


@matched
def run_atleast_read_after_write(x, y):
    a = torch.atleast_2d(x)
    x += 1
    return a


@refused
def run_einsum_diagonal_write(x, y):
    a = y.t() @ y
    torch.einsum("ii->i", a).zero_()
    return a


@refused
def run_alias_broadcast_tensors(x, y):
    a, b = torch.broadcast_tensors(x, x[:1])
    a += 1
    return x


@refused
def run_alias_meshgrid(x, y):
    a, b = torch.meshgrid(x, y[:, 0], indexing="ij")
    x += 1
    return a


@refused
def run_alias_sum_to_size(x, y):
    m = y.shape[0]
    a = y.sum_to_size(m, 4)
    a += 1
    return y


@matched
def run_alias_expand_write(x, y):
    n = x.shape[0]
    a = torch.zeros(1).expand(n)
    a[0] = 1
    return a


@matched
def run_expand_write_row(x, y):
    a = x[None].expand(2, -1)
    a[0] += 1
    return x


@matched
def run_overlap_slices_write(x, y):
    a = x.unfold(0, 2, 1)
    a[0].zero_()
    return x


@refused
def run_alias_resize(x, y):
    n = x.shape[0]
    a = x.clone()
    b = a[:1]
    a.resize_(n + 2)
    a.fill_(3)
    return b


@refused
def run_alias_deepcopy_views(x, y):
    a, b = copy.deepcopy([x, x[:2]])
    a += 1
    return b


@matched
def run_id_seen(x, y):
    n = x.shape[0]
    a = x * 2 if n > 3 else x
    seen = {id(x)}
    return x + (id(a) in seen)


@refused
def run_tensor_key_after_loop(x, y):
    m = y.shape[0]
    a = x
    for _ in range(m):
        a = a * 2
    return {x: 1}.get(a, 0)


@matched
def run_range_slice_index_matrix(x, y):
    m = y.shape[0]
    return y[range(m)[:2]]


@matched
def run_range_slice_tensor(x, y):
    n = x.shape[0]
    return x[range(n)[::-1]]


@matched
def run_range_tuple_equal(x, y):
    n = x.shape[0]
    return range(n) == tuple(range(n))


@matched
def run_index_tensor_list_dynamic(x, y):
    m = y.shape[0]
    return y[list(torch.arange(m)[:2])]


@matched
def run_index_nested_list_dynamic(x, y):
    m = y.shape[0]
    return y[[[i, 0] for i in range(min(m, 2))]]


@matched
def run_modular_power(x, y):
    n = x.shape[0]
    return pow(n + 1000, 7, 13)


@refused
def run_modular_inverse(x, y):
    n = x.shape[0]
    return pow(n + 1, -1, 37)


@matched
def run_float_sum(x, y):
    n = x.shape[0]
    return sum([1e16, float(n), -1e16])


@matched
def run_float_sum_tolist(x, y):
    n = x.shape[0]
    return int(sum([0.1] * n * 10))


@matched
def run_log1p_small(x, y):
    n = x.shape[0]
    return math.log1p(n * 1e-20) * 1e20


@matched
def run_numpy_array_equal_sum(x, y):
    n = x.shape[0]
    m = y.shape[0]
    return x + np.sum(np.array([n, m]) == 3)


@matched
def run_numpy_inplace_alias(x, y):
    n = x.shape[0]
    m = y.shape[0]
    a = np.array([n, m])
    b = a
    a += 1
    return int(b[0])


@refused
def run_scalar_array_truth(x, y):
    n = x.shape[0]
    return x + 1 if np.array([n - 5]) else x


@refused
def run_scalar_array_to_tensor(x, y):
    n = x.shape[0]
    m = y.shape[0]
    a = np.array([n, m])
    t = torch.from_numpy(a)
    t += 1
    return int(a[0])


@matched
def run_numpy_bool_array(x, y):
    n = x.shape[0]
    m = y.shape[0]
    return torch.tensor(np.array([n > 2, m > 2]))


@matched
def run_numpy_int32(x, y):
    n = x.shape[0]
    m = y.shape[0]
    return torch.tensor(np.array([n, m], dtype=np.int32))


@matched
def run_numpy_bool_not(x, y):
    n = x.shape[0]
    return x * 2 if ~(np.sqrt(n) > 2) else x


@matched
def run_numpy_bool_add(x, y):
    n = x.shape[0]
    m = y.shape[0]
    return int((np.int64(n) > 2) + (np.int64(m) > 2))


@matched
def run_numpy_divide_zero(x, y):
    n = x.shape[0]
    m = y.shape[0]
    return int(np.int64(n) // np.int64(m))


@matched
def run_numpy_maximum_nan(x, y):
    return float(np.maximum(0.0, (x.sum() / x.sum()).item()))


@matched
def run_numpy_flat_branch(x, y):
    n = x.shape[0]
    a = np.zeros(3)
    if n > 5:
        a.flat[0] = 2
    return x + a.sum()


@matched
def run_exp_overflow_caught(x, y):
    n = x.shape[0]
    try:
        v = math.exp(n * 100.0)
    except OverflowError:
        v = -1.0
    return min(v, 5.0)


@matched
def run_int_nan_caught(x, y):
    n = x.shape[0]
    try:
        v = int((x.sum() / n).item())
    except ValueError, OverflowError:
        v = -1
    return v


@matched
def run_zero_power_caught(x, y):
    n = x.shape[0]
    try:
        v = n ** (-1)
    except ZeroDivisionError:
        v = -1.0
    return v


@matched
def run_catch_math_domain(x, y):
    try:
        return math.log1p(x.sum().item()) + math.pow(x.sum().item() - 2, 0.5)
    except ValueError:
        return -1.0


@matched
def run_catch_view_stride(x, y):
    try:
        return y.t().view(-1)
    except RuntimeError:
        return x


@refused
def run_catch_fill_overflow(x, y):
    n = x.shape[0]
    try:
        return torch.full((2,), n * 30, dtype=torch.uint8)
    except RuntimeError:
        return torch.zeros(2, dtype=torch.uint8)


@refused
def run_catch_one_hot(x, y):
    n = x.shape[0]
    try:
        return F.one_hot(x.long(), 3)
    except RuntimeError:
        return torch.zeros(n, 3, dtype=torch.long)


@refused
def run_catch_singular_solve(x, y):
    try:
        return torch.linalg.solve(torch.eye(2) * x.sum(), torch.ones(2))
    except RuntimeError:
        return torch.zeros(2)


@refused
def run_catch_multinomial(x, y):
    try:
        return torch.multinomial(x[:1], 1)
    except RuntimeError:
        return torch.tensor([-1])


@refused
def run_catch_bincount(x, y):
    n = x.shape[0]
    try:
        return x.long().abs().sub(int(n > 6)).bincount()
    except RuntimeError:
        return x.long()


@refused
def run_catch_overlap(x, y):
    try:
        x[1:] += x[:-1]
    except RuntimeError:
        x += 1
    return x


@matched
def run_exception_message(x, y):
    n = x.shape[0]
    try:
        [1][n]
    except IndexError as e:
        return "list" in str(e)
    return False


@matched
def run_zip_longest_rows(x, y):
    n = x.shape[0]
    return torch.tensor(
        [a + b for a, b in itertools.zip_longest(*[iter(range(n))] * 2, fillvalue=0)],
        dtype=torch.long,
    )


@matched
def run_pairwise_shared_iterator(x, y):
    it = iter([x, x + 1, x + 2, x + 3])
    a, b = next(itertools.pairwise(it))
    return a + b + next(it, x * 0)


@matched
def run_islice_step_consumption(x, y):
    it = iter(range(20))
    list(itertools.islice(it, 0, 4, 3))
    list(itertools.islice(it, 0, 3, 5))
    return x + next(it)


@matched
def run_unpack_iterator_consumption(x, y):
    it = iter([x, x + 1, x + 2, x + 3])
    try:
        a, b = it
    except ValueError:
        pass
    return next(it, x * 0)


@refused
def run_any_generator_finally(x, y):
    log = []

    def generate_values():
        try:
            yield from x
        finally:
            log.append(1)

    any(v > 0 for v in generate_values())
    return len(log)


@matched
def run_generator_close_value(x, y):

    def generate_value():
        try:
            yield 1
        except GeneratorExit:
            return 5

    g = generate_value()
    next(g)
    return x + (g.close() or 0)


@refused
def run_destructor(x, y):

    class Guard:
        def __del__(self):
            x.add_(1)

    Guard()
    return x


@refused
def run_lru_cache_size(x, y):
    n = x.shape[0]

    @functools.lru_cache
    def get_buffer(k):
        return torch.zeros(k)

    a = get_buffer(n)
    a += x
    return get_buffer(n)


@refused
def run_lru_clear(x, y):
    state = [1]

    @functools.cache
    def get_scale():
        return state[0]

    get_scale()
    state[0] = 2
    get_scale.cache_clear()
    return x * get_scale()


@matched
def run_large_shift(x, y):
    n = x.shape[0]
    m = y.shape[0]
    return n >> m * 5


@matched
def run_list_plus_tail(x, y):
    n = x.shape[0]
    m = y.shape[0]
    t = 0
    for s in list(range(n)) + ([7] if m > 2 else []):
        t += s
    return t


@matched
def run_filter_then_append(x, y):
    n = x.shape[0]
    m = y.shape[0]
    v = [i for i in range(n) if x[i] > 0]
    if m > 2:
        v.append(3)
    return sum(v)


@matched
def run_tail_chunk_loop(x, y):
    n = x.shape[0]
    parts = [r * 2 for r in y]
    if n > 3:
        parts.append(y.sum(0))
    return torch.stack([p + 1 for p in parts])


@matched
def run_window_list_last(x, y):
    n = x.shape[0]
    starts = list(range(0, max(n - 4, 0) + 1, 3))
    if starts[-1] + 4 < n:
        starts.append(n - 4)
    t = 0
    for s in starts:
        t += s
    return t


@matched
def run_list_grows_in_iteration(x, y):
    n = x.shape[0]
    q = [n]
    for v in q:
        if v > 1:
            q.append(v // 2)
    return sum(q)


@matched
def run_defaultdict_count(x, y):
    d = collections.defaultdict(int)
    for v in x:
        d[bool(v > 0)] += 1
    return d[True]


@matched
def run_causal_flag_mask(x, y):
    n = x.shape[0]
    m = y.shape[0]
    return y @ y.T * 0 + (y @ y.T).masked_fill(
        torch.ones(m, m, dtype=torch.bool).triu(1) & (n > 1), 0
    )


@matched
def run_categorical_probabilities(x, y):
    return torch.distributions.Categorical(y.softmax(-1)).log_prob(y.argmax(-1))


@matched
def run_numpy_cumsum(x, y):
    n = x.shape[0]
    m = y.shape[0]
    return torch.tensor(np.cumsum([0, n, m]))


@matched
def run_bisect_bucket(x, y):
    n = x.shape[0]
    return bisect.bisect_left([2, 4, 8, 16], n)


@matched
def run_isclose(x, y):
    return x + math.isclose(x.sum().item(), 1.0)


@matched
def run_zip_star_pairs(x, y):
    a, b = zip(*[(v * 2, v + 1) for v in x])
    return torch.stack(a) + torch.stack(b)


@matched
def run_batched_dynamic(x, y):
    return sum((sum(b) ** 2 for b in itertools.batched(x, 2, strict=False)), x.sum())


@matched
def run_groupby_constant(x, y):
    return x * sum((len(list(g)) for k, g in itertools.groupby([1, 1, 2, 3, 3])))


@matched
def run_deque_unbounded(x, y):
    d = collections.deque()
    for v in x:
        d.append(v)
    if d:
        d.popleft()
    return sum(d, x.sum())


@matched
def run_deque_extendleft(x, y):
    d = collections.deque([x])
    d.extendleft([x + 1, x + 2])
    d.rotate(1)
    d.reverse()
    return d[0]


@matched
def run_set_inplace_alias(x, y):
    n = x.shape[0]
    s = {1}
    t = s
    s |= {n}
    return len(t)


@matched
def run_heap_topk(x, y):
    h = []
    for v in [x.sum().item(), y.sum().item(), 1.0]:
        heapq.heappush(h, v)
    return h[0]


@matched
def run_namespace_loop(x, y):
    s = types.SimpleNamespace(v=x)
    for r in y:
        s = types.SimpleNamespace(v=s.v + r[0])
    return s.v


@matched
def run_pad_power_two(x, y):
    n = x.shape[0]
    return F.pad(x, (0, 2 ** math.ceil(math.log2(n)) - n))


@matched
def run_enum_lookup(x, y):
    n = x.shape[0]
    return Mode(n % 2 + 1) is Mode.A


@matched
def run_catch_oom_fallback(x, y):
    try:
        return (y @ y.T).softmax(-1)
    except RuntimeError:
        return torch.cat([(r @ y.T).softmax(-1) for r in y.split(1)])


@pytest.mark.parametrize("model", MATCHED, ids=lambda model: model.__name__)
def test_file_matches_pytorch(model):
    session = session_of(export(model, ["n", "m 4"], {"n": 5, "m": 3}, verify=False))
    comparison_count = 0
    for (n, m), (low, high) in itertools.product(SIZES, [(-6, 7), (1, 9), (-8, 0)]):
        inputs = tuple(torch.randint(low, high, shape) / 2 for shape in [(n,), (m, 4)])
        try:
            model(*(x.clone() for x in inputs))
        except ArithmeticError, LookupError, RuntimeError, ValueError:
            continue
        assert_agrees(session, model, inputs)
        comparison_count += 1
    assert comparison_count >= 3


@pytest.mark.parametrize("model", REFUSED, ids=lambda model: model.__name__)
def test_export_is_refused_with_a_line(model):
    with pytest.raises(ExportError, match=r"test_python_semantics.py:\d+"):
        export(model, ["n", "m 4"], {"n": 5, "m": 3}, verify=False)
