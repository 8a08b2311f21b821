"""On the CPU, subnormal floats are kept or flushed as in eager."""

import contextlib
import platform

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kiln

from ..harness.matching import TOLERANCES

pytestmark = pytest.mark.usefixtures("seeded_without_gradients")
FUNCTIONS = [
    getattr(torch, name)
    for name in (
        "abs neg sign ceil floor sqrt rsqrt reciprocal log log2 log10 log1p expm1 sin tan asin atan sinh "
        "tanh asinh atanh relu lgamma"
    ).split()
]


@contextlib.contextmanager
def flushing():
    assert torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def subnormals(dtype, *shape):
    """From the smallest to the smallest normal number."""
    info = torch.finfo(dtype)
    steps = (1 / info.eps) ** torch.linspace(0, 1, torch.Size(shape).numel(), dtype=torch.float64)
    return (steps * info.eps * info.tiny).to(dtype).view(shape)


def assert_within_a_step(actual, expected):
    info = torch.finfo(expected.dtype)
    tolerance = {"rtol": TOLERANCES[expected.dtype][0], "atol": info.eps * info.tiny}
    torch.testing.assert_close(actual.double(), expected.double(), **tolerance, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"output_type": "tosa"}),
        *(
            pytest.param(dtype, options, marks=pytest.mark.exhaustive)
            for dtype, options in [
                (torch.float64, {}),
                (torch.bfloat16, {}),
                (torch.float16, {}),
                (torch.bfloat16, {"output_type": "tosa"}),
            ]
        ),
    ],
    ids=str,
)
def test_functions_take_and_give_subnormals(dtype, options):
    def model(x, exponents):
        y = x.flip(0)
        taking = [x + y, x * 3, x / y, x / 3, (x > y).to(dtype), x.fmod(y), x.atan2(y), x**0.25, F.silu(x)]
        # Eager's erf of 16 bits has an absolute error.
        taking.append(x.to(torch.promote_types(dtype, torch.float32)).erf().to(dtype))
        giving = [exponents.exp(), (exponents * 1.5).exp2(), (exponents + 2).sigmoid(), exponents.softmax(0)]
        return torch.stack([*(function(x) for function in FUNCTIONS), *taking, *giving])

    x = subnormals(dtype, 32)
    exponents = x.log()
    exponents[-1], x[::3] = 0, -x[::3]
    assert_within_a_step(torch_kiln.compile(model, **options)(x, exponents), model(x, exponents))


@pytest.mark.exhaustive
def test_remainder_by_a_subnormal():
    x = torch.tensor([1.3, -1e-300, 1e308, 3e-310, 2e-308], dtype=torch.float64)[:, None]
    y = subnormals(torch.float64, 32) * 3
    expected = torch.from_numpy(np.fmod(x.numpy(), y.numpy()))  # Eager's vector code overflows.
    assert torch.equal(torch_kiln.compile(torch.fmod)(x, y), expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
def test_rounding_to_float16_without_an_instruction():
    def model(x):
        return x.half(), (x.view(-1, 32) @ torch.eye(32)).half()

    x = torch.arange(-4800, 4800) * 2.0**-26
    torch.testing.assert_close(torch_kiln.compile(model, target="x86-64-v2")(x), model(x), rtol=0, atol=0)


def test_a_masked_score_has_no_weight():
    x = torch.tensor([0, -90, -104, -150, -1e4, -1e9, torch.finfo().min, -torch.inf])
    assert torch_kiln.compile(lambda x: x.softmax(0))(x).count_nonzero() == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_each_call_follows_set_flush_denormal(threads, monkeypatch):
    monkeypatch.setattr("torch_kiln._runtime.code.thread_count", lambda: threads)

    def model(x, matrix):
        return x @ matrix, x * 2, x.sum(1)

    x, matrix = subnormals(torch.float32, 512, 64) / 256, torch.randint(1, 3, (64, 64)).float()
    fast, expected = torch_kiln.compile(model), model(x, matrix)
    for _ in range(2):
        with flushing():
            flushed = fast(x, matrix)
            assert not (x[-1, -4:] * 2).view(torch.int32).any(), "the caller's mode has changed"
        assert not any(result.any() for result in flushed)
        torch.testing.assert_close(fast(x, matrix), expected, rtol=1e-5, atol=0)


def test_weights_keep_subnormals_whenever_they_are_prepared(tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4, eps=1e-30)).eval()
    model[0].weight.copy_(subnormals(torch.float32, 4, 4, 1, 1) / 2)
    x = torch.full((1, 4, 3, 3), 2.0**100)
    with flushing():
        fast = torch_kiln.compile(model, (x,))
    fast.save(tmp_path / "model.kiln")
    loaded = torch_kiln.load(tmp_path / "model.kiln")
    for each in fast, loaded:
        torch.testing.assert_close(each(x), model(x), rtol=1e-5, atol=0)
    with flushing():
        assert not loaded(x).any()
