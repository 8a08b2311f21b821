"""The CPU kernels that a training step needs."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from ..harness.kernels import checked_source, small_integers

pytestmark = pytest.mark.usefixtures("seeded_without_gradients")
aten = torch.ops.aten


def checked(model, *calls, **options):
    """Gives the kernels that a call runs."""
    return re.findall(r"entry_points = \[@([a-z_]+_[\dDx]+)", checked_source(model, *calls, **options))


def count(name, kernels):
    return sum(kernel.startswith(name) for kernel in kernels)


@pytest.mark.parametrize("target", [None, "x86-64-v2"])
@pytest.mark.parametrize(
    ("batch", "k", "rows", "columns"), [(1, 4099, 16, 16), (1, 300, 400, 272), (3, 1100, 208, 80)]
)
def test_operands_across_k_are_staged(batch, k, rows, columns, target):
    def model(x, y, bias):
        return (x.mT @ y + bias).relu()

    operands = small_integers(batch, k, rows), small_integers(batch, k, columns), small_integers(rows, 1)
    assert count("outer_products", checked(model, operands, target=target)) == 1


def test_k_and_the_batch_may_be_dynamic():
    calls = [(small_integers(b, k, 32), small_integers(b, k, 48)) for b, k in [(2, 700), (3, 2), (2, 5000)]]
    sizes = {0: Dim("batch"), 1: Dim("k")}
    assert count("outer_products", checked(lambda x, y: x.mT @ y, *calls, dynamic_shapes=(sizes, sizes))) == 1


@pytest.mark.parametrize(
    ("channels", "window", "stride", "groups"), [(3, 7, 2, 1), (32, 3, 1, 1), (48, 1, 2, 1), (32, 3, 2, 2)]
)
def test_both_gradients_of_a_convolution(channels, window, stride, groups):
    def model(grad, x, weight):
        geometry = [stride] * 2, [window // 2] * 2, [1, 1], False, [0, 0], groups
        grad, x = grad.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2)
        return aten.convolution_backward(grad, x, weight, None, *geometry, [True, True, False])[:2]

    side = 19 // stride + 1
    shapes = (3, side, side, 32), (3, 20, 20, channels), (32, channels // groups, window, window)
    assert count("outer_products", checked(model, tuple(small_integers(*x) for x in shapes))) == 1


@pytest.mark.parametrize(("channels", "window"), [(16, 1), (21, 3), (5, 1)])
def test_filters_that_are_no_weights_are_packed_at_each_call(channels, window):
    assert count(
        "pack",
        checked(F.conv2d, (small_integers(2, channels, 9, 9), small_integers(75, channels, window, window))),
    )


def test_winograd_works_in_blocks_with_filters_that_change():
    def model(x, weight):
        return F.conv2d(x, weight, padding=1)

    kernels = checked(model, (torch.randn(4, 32, 40, 40), torch.randn(32, 32, 3, 3) / 16))
    assert count("winograd_36x", kernels) == 1


def test_batch_norm_stores_no_distances_from_the_mean():
    weight = small_integers(32, 16, 1, 1)

    def model(x):
        return F.batch_norm(F.conv2d(x, weight), None, None, training=True)

    assert count("map_1x400x32", checked(model, (small_integers(4, 16, 10, 10) + 1,))) == 1


def test_max_pooling_sends_gradients_back_with_the_channels_last():
    def model(x, grad):
        _, places = F.max_pool2d(x, 3, 2, 1, return_indices=True)
        return aten.max_pool2d_with_indices_backward(grad, x, [3, 3], [2, 2], [1, 1], [1, 1], False, places)

    checked(model, (small_integers(2, 19, 9, 12), small_integers(2, 19, 5, 6)))
