"""Each integer op at the ends of its dtype, on the reference model, which stops at a forbidden overflow.

Only the inputs are left out for which the op's own exact result does not fit, or is not defined.
"""

import itertools
import operator

import pytest
import torch
import torch.nn.functional as F

from torch_kiln import TosaTarget

from ..harness.matching import assert_matches
from ..harness.reference_model import on_reference_model

DTYPES = [torch.int32, torch.int64, torch.int8, torch.uint8, torch.int16]
pytestmark = pytest.mark.usefixtures("seeded_without_gradients")


def extremes(dtype):
    info = torch.iinfo(dtype)
    low, high = info.min, info.max
    near = [low, low + 1, low // 2, -2, -1, 0, 1, 2, 7, info.bits, high // 2, high // 2 + 1, high - 1, high]
    return sorted({x for x in near if x >= low})


def fits(number, dtype):
    """TOSA computes the narrow dtypes in int32."""
    info = torch.iinfo(torch.promote_types(dtype, torch.int32))
    return info.min <= number <= info.max


def check(function, *inputs):
    assert_matches(on_reference_model(function, TosaTarget())(*inputs), function(*inputs))


def each_dtype(cases, always=()):
    """The cases named in `always` run for int32 and int64 without --exhaustive."""
    parameters = [
        pytest.param(
            name,
            dtype,
            id=f"{name}-{str(dtype).removeprefix('torch.')}",
            marks=[] if name in always and dtype.itemsize >= 4 else pytest.mark.sampled(24),
        )
        for name in cases
        for dtype in DTYPES
    ]
    return pytest.mark.parametrize(("name", "dtype"), parameters)


def by_name(names):
    return {name: getattr(torch, name) for name in names.split()}


OF_A_VECTOR = {
    **by_name("abs neg sign sgn signbit square relu bitwise_not logical_not round ceil floor trunc isfinite"),
    **by_name("amax amin aminmax argmax argmin all any count_nonzero prod median msort sigmoid"),
    "conversions": lambda x: [x.to(to) for to in (*DTYPES, torch.bool, torch.float32, torch.bfloat16)],
    "float16": lambda x: x.half(),
    "clamp": lambda x: (x.clamp(1, 100), F.hardtanh(x, 0, 5), F.threshold(x, 3, 1)),
    "powers": lambda x: (x**2, x**3, x**0),
    "by_the_largest": lambda x: [f(x, torch.iinfo(x.dtype).max) for f in (operator.mod, operator.floordiv)],
    "by_small_numbers": lambda x: (x % 3, x // 3, x.fmod(3), x << 3, x >> 3, x * 3, x / 3),
    "sort": lambda x: (*x.sort(), *x.sort(descending=True)),
    "topk": lambda x: (*x.topk(3), *x.topk(3, largest=False), *x.kthvalue(2)),
    "extreme_and_place": lambda x: (*x.max(0), *x.min(0)),
    "running_extremes": lambda x: (*x.cummax(0), *x.cummin(0)),
    "cumprod": lambda x: x.cumprod(0, dtype=x.dtype),
    "mode": lambda x: x.mode().values,
    "mean": lambda x: x.abs().mean(dtype=torch.float32),
    "search": lambda x: (torch.searchsorted(x.sort().values, x), torch.isin(x, x[:3])),
    "max_pool": lambda x: F.max_pool2d(x.view(1, 1, -1, 1), (3, 1), 1, (1, 0), return_indices=True),
    "moves": lambda x: (x.flip(0), x.roll(2), x.diag(), x.expand(3, -1).tril(), x[torch.tensor([-1, 0])]),
    "scatter": lambda x: x.scatter(0, torch.tensor([2, 0, 1]), x),
    "scatter_extremes": lambda x: [
        x.scatter_reduce(0, torch.tensor([2, 0, 2]), x, kind) for kind in ("amax", "amin")
    ],
}


@each_dtype(OF_A_VECTOR, always=("abs", "conversions", "by_the_largest"))
def test_op_of_a_vector(name, dtype):
    x = torch.tensor(extremes(dtype), dtype=dtype)
    check(OF_A_VECTOR[name], x[torch.randperm(len(x))])


def divides(x, y, dtype):
    return y != 0 and fits(x // y, dtype)


OF_A_PAIR = {
    **{
        name: (op, lambda *_: True)
        for name, op in by_name(
            "mul maximum minimum fmax fmin eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor logical_xor "
            "bitwise_left_shift bitwise_right_shift heaviside copysign"
        ).items()
    },
    **{name: (op, divides) for name, op in by_name("remainder fmod floor_divide true_divide").items()},
    "truncating_division": (lambda x, y: x.div(y, rounding_mode="trunc"), divides),
    "pow": (torch.pow, lambda *_: True),
    "gcd": (torch.gcd, lambda x, y, dtype: min(x, y) != torch.iinfo(dtype).min),
    "lcm": (torch.lcm, lambda x, y, dtype: min(x, y) != torch.iinfo(dtype).min),
    "add": (torch.add, lambda x, y, dtype: fits(x + y, dtype)),
    "sub": (torch.sub, lambda x, y, dtype: fits(x - y, dtype)),
    "add_scaled": (lambda x, y: x.add(y, alpha=2), lambda x, y, dtype: fits(x + 2 * y, dtype)),
    "sub_scaled": (lambda x, y: x.sub(y, alpha=2), lambda x, y, dtype: fits(x - 2 * y, dtype)),
    "addcmul": (lambda x, y: x.addcmul(y, y * 0 + 2), lambda x, y, dtype: fits(x + 2 * y, dtype)),
    "sum": (
        lambda x, y: torch.stack([x, y]).sum(0, dtype=x.dtype),
        lambda x, y, dtype: fits(x + y, dtype),
    ),
    "diff": (lambda x, y: torch.stack([y, x]).diff(dim=0), lambda x, y, dtype: fits(x - y, dtype)),
    "index_add": (
        lambda x, y: x.index_add(0, torch.arange(len(x)), y),
        lambda x, y, dtype: fits(x + y, dtype),
    ),
    "matmul": (
        lambda x, y: torch.stack([x, y], 1) @ torch.ones(2, 1, dtype=x.dtype),
        lambda x, y, dtype: fits(x + y, dtype),
    ),
}


@each_dtype(OF_A_PAIR, always=("remainder", "floor_divide", "add_scaled"))
def test_op_of_a_pair(name, dtype):
    function, is_valid = OF_A_PAIR[name]
    pairs = [pair for pair in itertools.product(extremes(dtype), repeat=2) if is_valid(*pair, dtype)]
    check(function, *torch.tensor(pairs, dtype=dtype).T.contiguous())


@each_dtype(["cumsum"], always=["cumsum"])
def test_cumsum(name, dtype):
    """In some rows all running totals fit, but the sum of two neighbours does not."""
    rows = [
        row
        for row in itertools.product(extremes(dtype), repeat=3)
        if all(fits(total, dtype) for total in itertools.accumulate(row))
    ]
    check(lambda x: (x.cumsum(1), x.cumsum(1, dtype=dtype)), torch.tensor(rows, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_floats_at_the_ends_of_an_integer_dtype(dtype):
    end = 2.0 ** (torch.iinfo(dtype).bits - 1)
    below = end * (1 - 2**-24)
    check(lambda x: x.to(dtype), torch.tensor([-end, -below, below, end / 2, -0.9, 0.9, -65536.5, 2.0**30]))
