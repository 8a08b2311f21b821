"""Winograd's method mixes the pixels of a tile, but a wild one must reach only its own windows."""

import math
import zlib

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_kiln

WILD = [math.nan, math.inf, -math.inf, 1e4, -1e8, 1e30]
pytestmark = pytest.mark.usefixtures("seeded_without_gradients")


def convolve(x, filters):
    """The input has its channels last, as Winograd's method needs."""
    return F.conv2d(F.pad(x, (0, 0, 1, 1, 1, 1)).permute(0, 3, 1, 2), filters)


def stored(filters):
    return lambda x: convolve(x, filters), filters


def floats(count):
    return stored(torch.randn(count, 32, 3, 3) / 16)


def levels(count, limit):
    whole, scales = torch.randint(-limit, limit, (count, 32, 3, 3)).char(), torch.rand(count, 1, 1, 1) / limit
    return lambda x: convolve(x, whole * scales), whole * scales


def halves(count):
    filters = (torch.randn(count, 32, 3, 3) / 16).bfloat16()
    return lambda x: convolve(x, filters.float()), filters.float()


def compiled(model, *examples, **options):
    fast = torch_kiln.compile(model, examples, **options)
    assert b"@winograd_" in zlib.decompress(fast._main_program().code.source)
    return fast


def assert_like_direct_sums(actual, x, filters):
    """Each error is measured by the largest term that the output's own window can give."""
    exact = convolve(x.double(), filters.double())
    sizes = F.max_pool2d(x.abs().amax(3).nan_to_num(0, 0)[:, None], 3, 1, 1).double()
    scale = sizes * filters.abs().nan_to_num(0, 0).max() + 1e-300
    torch.testing.assert_close(actual / scale, exact / scale, rtol=0, atol=2e-3, equal_nan=True)


def check_wild_pixels(fast, filters, shape):
    for value in WILD:
        x = torch.randn(shape)
        # These fall on each place of a tile, and on the image's corners.
        x[0, ::5, ::5, 3] = x[-1, -1, -1] = value
        assert_like_direct_sums(fast(x), x, filters)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        pytest.param(lambda: floats(48), (1, 26, 23, 32), id="side_4"),
        pytest.param(lambda: floats(32), (2, 11, 12, 32), id="side_2"),
        pytest.param(lambda: levels(80, 8), (1, 26, 24, 32), id="int4", marks=pytest.mark.exhaustive),
        pytest.param(lambda: levels(112, 128), (1, 24, 26, 32), id="int8"),
        pytest.param(lambda: halves(48), (1, 26, 23, 32), id="bfloat16", marks=pytest.mark.exhaustive),
    ],
)
def test_a_wild_pixel_stays_in_its_windows(build, shape):
    model, filters = build()
    check_wild_pixels(compiled(model, torch.randn(shape)), filters, shape)


def test_dynamic_sizes():
    model, filters = floats(32)
    sizes = {axis: Dim(f"size{axis}") for axis in range(3)}
    fast = compiled(model, torch.randn(2, 9, 10, 32), dynamic_shapes=(sizes,))
    for shape in (2, 13, 6, 32), (3, 2, 19, 32):
        check_wild_pixels(fast, filters, shape)


def test_filters_that_change_or_are_not_finite():
    x, filters = torch.randn(4, 31, 33, 32), torch.randn(32, 32, 3, 3) / 16
    fast = compiled(convolve, x, filters)
    check_wild_pixels(lambda x: fast(x, filters), filters, x.shape)
    filters[1, 2, 1, 1], filters[17, 0, 1, 1], filters[18, 5, 1, 1] = math.inf, -math.inf, math.nan
    assert_like_direct_sums(fast(x, filters), x, filters)


@pytest.mark.parametrize(("depth", "stride", "side"), [(3, 1, 14), (2, 2, 31)])
def test_three_dimensions(depth, stride, side):
    filters = torch.randn(32, 32, depth, 3, 3) / 32

    def model(x):
        return F.conv3d(x, filters.to(x.dtype), stride=(stride, 1, 1), padding=1)

    fast = compiled(model, x := torch.randn(2, 32, 4, side, 16))
    x[1, 3, 2, 5, 5], x[0, 0, 0, 0, 0] = math.nan, math.inf
    torch.testing.assert_close(fast(x).double(), model(x.double()), rtol=0, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("dilation", [(2, 2), (1, 3)])
def test_dilation(dilation):
    filters = torch.randn(48, 32, 3, 3) / 16

    def model(x):
        return F.conv2d(x, filters.to(x.dtype), padding=dilation, dilation=dilation).relu()

    fast = compiled(model, x := torch.randn(2, 32, 22, 24))
    x[1, 3, 5, 5] = math.nan
    torch.testing.assert_close(fast(x).double(), model(x.double()), rtol=0, atol=1e-4, equal_nan=True)


def test_zeros_stay_zeros_beside_other_values():
    model, filters = floats(32)
    x = torch.zeros(1, 24, 24, 32)
    x[0, ::5, ::5] = torch.randn(32)
    assert_like_direct_sums(compiled(model, x)(x), x, filters)
