"""Many small terms after a large one, as in the gradient of a language model's head."""

import pytest
import torch

import torch_kiln
from e2e_testing.harness.matching import relative_error


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 50257, 96), (7, 40004, 40), (64, 50257, 40), (64, 32768, 130)]
)
def test_matmul_keeps_small_terms(rows, depth, columns, is_dynamic):
    torch.manual_seed(0)
    left, right = (3 * torch.randn(rows, depth)).softmax(1), 0.1 + 0.1 * torch.randn(depth, columns)
    left[:, 5] -= 1
    size = torch.export.Dim("depth")
    sizes = ({1: size}, {0: size}) if is_dynamic else None
    product = torch_kiln.compile(lambda x, y: x @ y, (left, right), dynamic_shapes=sizes)
    for count in (depth, 2, 512, 513) if is_dynamic else (depth,):
        x, y = left[:, :count], right[:count]
        assert relative_error(product(x, y).double(), x.double() @ y.double()) < 5e-6
