"""Each family of kernels, on a lavapipe with cooperative matrices and under Vulkan's validation layers."""

import os
import subprocess
import sys
import zlib

import pytest
import torch
import torch.nn.functional as F

import torch_kiln
from e2e_testing.harness import newer_vulkan
from e2e_testing.harness.matching import assert_matches

KERNELS = [
    *("matmul_cooperative8_f16", "matmul_f32", "add_parts", "reduce_runs", "row_reduction", "update", "put"),
    *("flash_attention_cooperative8_f16", "flash_attention_f32", "join_attention"),
    *("matmul_cooperative8_i8", "matrix_vector", "window_matmul_cooperative8_f16", "add_parts_of_rows"),
]


def families(rows, image, cache, index):
    """With odd sizes, and whole numbers wherever float16 sums them."""
    cache[:, :, index] = rows[:2, :20] / 4
    query, keys = cache[:, :, :3], cache.half()
    wide = F.conv2d(image.half(), image[:8, :, :1, :1].half()).clamp(-2, 2)
    depthwise = F.conv2d(wide, image[:8, :1, :3, :3].half(), groups=8)
    return (
        torch._int_mm(rows.to(torch.int8), rows.to(torch.int8).T),
        rows[:3] @ rows.T,
        F.conv2d(depthwise, image[:, 0, :8, :1, None].half()),
        F.layer_norm(rows.repeat(1, 5)[:6] @ rows.repeat(1, 5).T, (37,)),
        rows.half() @ rows.half().T,
        rows[:5] @ rows.T,
        F.conv2d(image.half(), image[:, :, :3, :3].half(), stride=2, padding=1),
        F.conv2d(image, image[0, :, None, :3, :3], groups=5),
        F.layer_norm(rows, (4099,)),
        rows[:, :77].softmax(1),
        F.scaled_dot_product_attention(query, cache, cache),
        F.scaled_dot_product_attention(keys[:, :, :37], keys, keys, is_causal=True),
        rows.index_add(0, index, rows[:2]),
    )


def draw():
    rows, image = torch.randint(-1, 2, (37, 4099)).float(), torch.randint(-3, 4, (12, 5, 9, 11)).float()
    return rows, image, torch.randn(1, 2, 601, 20) / 2, torch.tensor([3, 30])


def check():
    compiled = torch_kiln.compile(families, draw(), backend="vulkan")
    source = zlib.decompress(compiled._main_program().code.source).decode()
    assert [kernel for kernel in KERNELS if f"@{kernel}_" not in source] == []
    for ours in draw(), draw():
        eagers = [x.clone() for x in ours]
        assert_matches((compiled(*ours), ours[2]), (families(*eagers), eagers[2]))


@pytest.mark.skipif(not newer_vulkan.PREFIX.exists(), reason="tools/setup fetches that driver on x86-64")
def test_kernels_match_eager_and_break_no_rule(tmp_path):
    variables = os.environ | newer_vulkan.variables(tmp_path) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Validation Layer Active" in done.stdout and "Validation Error" not in done.stdout, done.stdout


if __name__ == "__main__":
    torch.manual_seed(0)
    check()
