"""Each CPU's instructions for bytes and bfloat16: emulated on any machine, and run wherever that can."""

import contextlib
import zlib

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import torch_kiln
from torch_kiln import DeviceError
from torch_kiln._compiler.backend.targets import toolchain_for
from torch_kiln._runtime import hardware

from ..harness.kernels import small_integers
from ..harness.other_cpus import HAS_QEMU, arm_under_qemu, assembly_of, emulated_instructions

ops = torch.ops.quantized_decomposed


def layers(rows, image, weights, real=lambda x: x):
    """Ragged tiles, odd depths, a depth that is cut into blocks, and each kind of convolution."""
    wide, deep, filters, depthwise, stem = weights
    return [
        F.linear(real(rows[:, :67]), wide),
        F.linear(real(rows[:1, :67]), wide),
        F.linear(real(rows), deep),
        F.conv2d(real(image), filters, padding=1),
        F.conv2d(real(image), depthwise, stride=2, padding=1, groups=32),
        F.conv2d(real(image[:, :3]), stem, stride=2, padding=2),
    ]


SHAPES = [(37, 67), (70, 2052), (24, 32, 3, 3), (32, 1, 3, 3), (16, 3, 5, 5)]


class Bytes(nn.Module):
    """Its sums are integers below 2 ** 24, and so exact in eager too."""

    def __init__(self, most):
        super().__init__()
        drawn = [torch.randint(-most, min(most, 127) + 1, shape, dtype=torch.int8) for shape in SHAPES]
        # The largest pairs of products.
        drawn[0][0], drawn[0][1] = -most, min(most, 127)
        self.weights = nn.ParameterList(nn.Parameter(x, requires_grad=False) for x in drawn)

    def forward(self, rows, image):
        weights = [ops.dequantize_per_tensor(x, 1.0, 0, -128, 127, torch.int8) for x in self.weights]
        return layers(
            rows, image, weights, lambda x: ops.dequantize_per_tensor(x, 1.0, 3, 0, 255, torch.uint8)
        )

    def draw(self, count):
        rows, image = (torch.randint(256, x, dtype=torch.uint8) for x in [(count, 2052), (1, 32, 7, 9)])
        rows[0, :67] = 255
        return rows, image


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(small_integers(*x, dtype=torch.bfloat16) for x in SHAPES)
        self.weights[0].data[:, 65] = 1

    def forward(self, rows, image):
        return layers(rows, image, self.weights)

    def draw(self, count):
        rows, image = (small_integers(*x, dtype=torch.bfloat16) for x in [(count, 2052), (1, 32, 7, 9)])
        # The last pair of an odd depth starts with this step again.
        rows[2, 65] = torch.inf
        return rows, image


class Levels(nn.Module):
    """As torchao's dynamic schemes multiply."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-8, 8, (40, 2, 32), dtype=torch.int8), requires_grad=False)
        self.scale = nn.Parameter(2.0 ** torch.randint(-2, 2, (40, 2, 1)))

    def forward(self, rows):
        return [F.linear(rows.float() * 1, (self.weight.float() * self.scale).flatten(1))]

    def draw(self, count):
        return (torch.randint(-128, 128, (count, 64), dtype=torch.int8),)


# The target, the microkernel, the instruction in its assembly, and the model.
ROWS = [
    ("cascadelake", "u8_i8", "vpdpbusd", lambda: Bytes(128)),
    ("alderlake", "u8_i8", "vpdpbusd", lambda: Bytes(128)),
    ("x86-64-v4", "u8_i7", "vpmaddubsw", lambda: Bytes(64)),
    ("x86-64-v3", "u8_i7", "vpmaddubsw", lambda: Bytes(64)),
    ("x86-64-v3", "i16_i8", "vpmaddwd", lambda: Bytes(65)),
    ("cascadelake", "i16_i4", "vpdpwssd", Levels),
    ("alderlake", "i16_i4", "vpdpwssd", Levels),
    ("cooperlake", "bf16", "vdpbf16ps", Halves),
    ("neoverse-n1", "i8", "sdot", lambda: Bytes(128)),
    ("neoverse-v1", "i8_tile", "smmla", lambda: Bytes(128)),
    ("neoverse-v1", "bf16", "bfdot", Halves),
]
each_row = pytest.mark.parametrize(
    ("target", "kernel", "mnemonic", "build"), ROWS, ids=[f"{x[0]}-{x[1]}" for x in ROWS]
)


def compiled_for(target, build, is_dynamic=False):
    torch.manual_seed(0)
    model = build().requires_grad_(False)
    example = model.draw(29)
    sizes = [{0: Dim("rows")}, *[None] * len(example[1:])] if is_dynamic else None
    return model, torch_kiln.compile(model, example, target=target, dynamic_shapes=sizes)


def assert_exact(model, compiled, *counts):
    for args in map(model.draw, counts):
        torch.testing.assert_close(compiled(*args), model(*args), rtol=0, atol=0, equal_nan=True)


def running(target):
    needed = set(toolchain_for("cpu", target).target.features)
    if hardware.cpu_features() >= needed:
        return contextlib.nullcontext()
    if "aarch64" not in needed or not HAS_QEMU:
        pytest.skip(f"this machine cannot run {target}")
    return arm_under_qemu()


@each_row
def test_the_instruction_is_used_and_exact(target, kernel, mnemonic, build, tmp_path):
    model, compiled = compiled_for(target, build)
    assert f'microkernel = "{kernel}"'.encode() in zlib.decompress(compiled._main_program().code.source)
    assert f"\t{mnemonic}\t" in assembly_of(compiled, tmp_path)
    with running(target):
        assert_exact(model, compiled, 29)


@each_row
def test_emulated_with_any_number_of_rows(target, kernel, mnemonic, build):
    with emulated_instructions():
        model, compiled = compiled_for(target, build, is_dynamic=True)
        assert_exact(model, compiled, 29, 3)
    assert b"call_intrinsic" not in zlib.decompress(compiled._main_program().code.source)


@pytest.mark.parametrize("target", ["cooperlake", "neoverse-v1"])
@pytest.mark.parametrize(("keys", "depth"), [(67, 40), (8, 6)])
def test_attention_on_bfloat16(target, keys, depth):
    torch.manual_seed(0)
    args = tuple(torch.randn(1, 2, count, depth).bfloat16() for count in (35, keys, keys))
    exact = F.scaled_dot_product_attention(*(x.double() for x in args))
    with emulated_instructions():
        actual = torch_kiln.compile(lambda *x: F.scaled_dot_product_attention(*x), args, target=target)(*args)
    assert (actual - exact).norm() < 1.2 * (F.scaled_dot_product_attention(*args) - exact).norm()


def test_weights_that_outgrow_seven_bits_get_other_code():
    with emulated_instructions():
        model, compiled = compiled_for("x86-64-v3", lambda: Bytes(64))
        model.weights[0][1] = 127
        assert_exact(model, compiled, 29)
    assert b'"i16_i8"' in zlib.decompress(compiled._main_program().code.source)


def test_a_file_needs_only_the_instructions_that_it_uses(tmp_path, monkeypatch):
    x, floats = torch.randn(4, 64), nn.Linear(64, 32)
    torch_kiln.compile(floats, (x,), target="cooperlake").save(tmp_path / "floats.kiln")
    compiled_for("cooperlake", lambda: Bytes(128))[1].save(tmp_path / "bytes.kiln")
    plain = frozenset(toolchain_for("cpu", "x86-64-v4").target.features)
    monkeypatch.setattr(hardware, "cpu_features", lambda: plain)
    assert set(torch_kiln.load(tmp_path / "floats.kiln").programs[0].code.target.features) == plain
    with pytest.raises(DeviceError, match="needs avx512_vnni, which"):
        torch_kiln.load(tmp_path / "bytes.kiln")(*Bytes(1).draw(29))


@pytest.mark.parametrize("zero", [-128, -3, 4])
def test_quantising_gives_eagers_levels(zero):
    def levels(x):
        clamped = x, x.relu(), F.relu6(x), x.clamp(-1.3, 900), x.clamp(500, 600)
        return [ops.quantize_per_tensor(y, 0.25, zero, -128, 127, torch.int8) for y in clamped]

    x = torch.cat(
        [torch.arange(-700, 700) / 8, torch.randn(1000) * 9, torch.tensor([torch.inf, -torch.inf, 1e30])]
    )
    torch.testing.assert_close(torch_kiln.compile(levels, (x,))(x), levels(x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_around_a_clamp(dtype):
    def rounded(x):
        return [F.relu6(x.to(dtype)), (x * 2).to(dtype).relu(), (x * 3).to(dtype).clamp(-1.3, 0.7)]

    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    x = torch.cat([torch.randn(2000) * 4, nans, torch.tensor([torch.inf, 3.4e38, 1e-39])])
    torch.testing.assert_close(
        torch_kiln.compile(rounded, (x,))(x), rounded(x), rtol=0, atol=0, equal_nan=True
    )
