"""Models that torchao has quantised: their results, their integer arithmetic, and their size."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchao import quantization as ao
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from transformers import LlamaConfig, LlamaForCausalLM

import torch_kiln
from torch_kiln._runtime import container

from ..cases.quantised import Holding, by_group, by_token, nibbles, scales
from ..harness.framework import randomized
from ..harness.matching import assert_matches
from ..models.quantised import QUANTIZERS, pt2e, weight_only
from ..models.workloads import MainOutput


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.wide = nn.Conv2d(32, 32, 3, padding=1)
        self.narrow = nn.Sequential(nn.Conv2d(32, 32, 3, 2, groups=32), nn.ReLU6(), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(288, 64), nn.GELU(), nn.Linear(64, 300))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.narrow((x + self.wide(x)).relu()))


def contractions(module):
    """The element types of the inputs and the result of each matmul and convolution."""
    ops = [op.operation for op in module.body.operations[0].regions[0].blocks[0]]
    return [
        tuple(str(x.type.element_type) for x in op.operands)
        for op in ops
        if re.search("matmul|conv", op.name)
        or (op.name == "linalg.generic" and "reduction" in str(op) and re.search("arith.mul[if]", str(op)))
        if len(op.operands) == 3 and op.operands[1].owner.name != "tensor.empty"
    ]


def saved_bytes(compiled, folder):
    compiled.save(folder / "model.kiln")
    return (folder / "model.kiln").stat().st_size


@pytest.mark.sampled(3)
@pytest.mark.parametrize("quantizer", QUANTIZERS)
@torch.no_grad()
def test_pt2e(quantizer):
    torch.manual_seed(0)
    model, (example, other, batch) = randomized(Residual()), torch.randn(3, 4, 3, 14, 14)
    sizes = ({0: Dim("batch")},)
    quantised = pt2e(model, quantizer, [example, other], sizes)
    compiled = torch_kiln.compile(quantised, (example,), dynamic_shapes=sizes)
    # A value within float32's rounding of a tie may take the next level, which moves what follows it.
    for x in (batch, batch[:3]):
        assert (compiled(x) - quantised(x)).norm() < (model(x) - quantised(x)).norm() / 3

    found = contractions(torch_kiln.lower(quantised, (example,), output_type="linalg"))
    layers = sum(
        "dequantize_per_" in str(x.target) and x.args[0].op == "get_attr" for x in quantised.graph.nodes
    )
    assert found.count(("i8", "i8", "i32")) >= layers >= 2
    assert found.count(("f32", "f32", "f32")) == 5 - layers


def test_groups_are_multiplied_as_integers():
    def linear(x, weight, scale):
        return by_token(x) @ by_group(weight, scale).t()

    module = torch_kiln.lower(
        Holding(linear, nibbles(9, 64), scales(9, 4)), (torch.randn(5, 64),), output_type="linalg"
    )
    assert contractions(module) == [("i8", "i8", "i32")]


def test_the_torch_dialect_keeps_the_quantisation_ops():
    example = torch.randn(2, 8)
    module = torch_kiln.lower(pt2e(nn.Sequential(nn.Linear(8, 4)), "x86", [example]), (example,))
    assert str(module).count("quantized_decomposed.dequantize_per_") == 2


GROUPS = ao.PerGroup(32)
# With the bytes that each needs for a weight: its level, and its share of the scales and zero points.
CONFIGS = {
    "int8": (ao.Int8WeightOnlyConfig(set_inductor_config=False), 1),
    "int8_groups": (ao.Int8WeightOnlyConfig(granularity=GROUPS, set_inductor_config=False), 1 + 4 / 32),
    "int4": (ao.IntxWeightOnlyConfig(torch.int4, GROUPS), 0.5 + 4 / 32),
    "int4_asymmetric": (ao.IntxWeightOnlyConfig(torch.int4, GROUPS, ao.MappingType.ASYMMETRIC), 0.5 + 5 / 32),
    "int4_opaque": (PrototypeInt4WeightOnlyConfig(group_size=32, set_inductor_config=False), 0.5 + 8 / 32),
    "int8_dynamic": (ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False), 1),
    "int4_dynamic": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS), 0.5 + 4 / 32),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_quantize_(name, tmp_path):
    torch.manual_seed(0)
    model, (config, each) = nn.Linear(1024, 1024), CONFIGS[name]
    ao.quantize_(model, config)
    compiled = torch_kiln.compile(model, (torch.randn(3, 1024),), dynamic_shapes=({0: Dim("rows")},))
    size, (manifest, blobs) = saved_bytes(compiled, tmp_path), container.read(tmp_path / "model.kiln")
    # The size of the code follows the CPU. Overlapping panels and the bias add a little to the weights.
    code = sum(len(blobs[program[part]]) for program in manifest["programs"] for part in ("module", "source"))
    assert size - code < 1.03 * each * 1024**2 and code < 200_000
    loaded = torch_kiln.load(tmp_path / "model.kiln")
    for x in (torch.randn(1, 1024), torch.randn(70, 1024)):
        assert_matches(loaded(x), model(x))


@pytest.mark.parametrize("bits", [8, 4])
@torch.no_grad()
def test_a_decoder_with_quantised_weights(bits):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = weight_only(
        MainOutput(LlamaForCausalLM(LlamaConfig(vocab_size=50, use_cache=False, **sizes))).eval(), bits
    )
    tokens = torch.randint(50, (2, 9))
    assert_matches(torch_kiln.compile(model, (tokens,))(tokens), model(tokens))


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
@pytest.mark.parametrize("bits", [8, 4])
def test_no_call_expands_the_weights(bits, backend, tmp_path):
    model = weight_only(nn.Sequential(nn.Embedding(300, 64), nn.Linear(64, 300)), bits)
    torch_kiln.compile(model, (torch.tensor([7]),), backend=backend, keep_ir=tmp_path)
    (kernels,) = tmp_path.glob("*kernels.mlir")
    shapes = re.findall(r"tensor<([\dx]+)xf32>", kernels.read_text())
    assert max(torch.Size(map(int, shape.split("x"))).numel() for shape in shapes) < 1000
