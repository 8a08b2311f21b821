"""Targets, the rule for 64-bit types, and files."""

import logging
import shutil
import subprocess
import sysconfig
from pathlib import Path

import iree.compiler
import iree.runtime
import pytest
import torch
import torch.nn.functional as F
import torch_mlir
from torch import nn
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.matching import assert_matches
from e2e_testing.harness.reference_model import run_module
from torch_kiln import ArgumentError, ExecutionError, LoweringError, TosaTarget

X, IDS = torch.randn(4, 3), torch.tensor([3, 0])


def lower(model, *args, **options):
    return torch_kiln.lower(model, args, output_type="tosa", **options)


def target_of(module):
    return module.operation.attributes["kiln.tosa_target"].value


@pytest.mark.parametrize(
    ("model", "args", "options", "expected"),
    [
        (torch.tanh, [X], {}, "version=1.0 profiles=pro_fp extensions=none level=8k"),
        (torch.abs, [IDS.int()], {}, "version=1.0 profiles=pro_int extensions=none level=8k"),
        (torch.tanh, [X.bfloat16()], {}, "version=1.0 profiles=pro_fp extensions=bf16 level=8k"),
        (lambda x: x[x.argmax(0)], [X], {}, "version=1.0 profiles=pro_int,pro_fp extensions=none level=8k"),
        (F.embedding, [IDS, X], {}, "version=1.1.draft profiles=pro_int,pro_fp extensions=int64 level=8k"),
        (
            torch.flatten,
            [X],
            {"dynamic_shapes": [{0: Dim("n")}]},
            "version=1.1.draft profiles=pro_fp extensions=shape level=8k",
        ),
        (
            torch.tanh,
            [X],
            {"tosa_target": TosaTarget(extensions=["fft"], level="none")},
            "version=1.0 profiles=pro_fp extensions=fft level=none",
        ),
    ],
)
def test_the_smallest_target_is_chosen_and_told(model, args, options, expected, caplog):
    with caplog.at_level(logging.INFO, "torch_kiln"):
        module = lower(model, *args, **options)
    assert target_of(module) == expected and expected in caplog.text
    names = {op.operation.name for op in module.body.operations[0].entry_block.operations}
    assert {name.partition(".")[0] for name in names} == {"tosa", "func"}


def test_version_1_0_has_int32_in_the_signature_and_the_executable_does_not():
    def model(ids, x):
        return F.embedding(ids, x).argmax(1)

    module = lower(model, IDS, X, tosa_target="1.0")
    assert str(module.body.operations[0].type) == "(tensor<2xi32>, tensor<4x3xf32>) -> tensor<2xi32>"
    compiled = torch_mlir.compile(model, (IDS, X), output_type="tosa", backend="cpu", tosa_target="1.0")
    assert_matches(compiled(IDS, X), model(IDS, X))
    with pytest.raises(ArgumentError, match="do not fit int32"):
        compiled(IDS + 2**32, X)
    with pytest.raises(ExecutionError, match="index out of range"):
        compiled(IDS + 1, X)


@pytest.mark.parametrize(
    "model",
    [
        torch.sum,
        lambda x: x * x > 9,
        lambda x: (x * x // 2**32).int(),
        lambda x: (x + 1).float(),
        lambda x: x.float().long(),
    ],
)
def test_int64_data_is_never_truncated_in_silence(model):
    large = torch.tensor([2**31 - 1, 2**30])
    assert_matches(torch_kiln.compile(model, (large,), output_type="tosa")(large), model(large))
    with pytest.raises(LoweringError, match=r"(?s)- aten\..*may not fit int32.*allow-narrowing"):
        lower(model, large, tosa_target="1.0")
    narrow = TosaTarget(version="1.0", allow_narrowing=True)
    assert_matches(torch_kiln.compile(model, (IDS,), output_type="tosa", tosa_target=narrow)(IDS), model(IDS))


def test_wide_values_inside_bring_the_extension():
    assert "extensions=int64" in target_of(lower(lambda x: x.sum().float(), IDS.int()))


def test_positions_and_masks_are_narrowed():
    def model(mask, table):
        positions = (mask.cumsum(0) - 1).clamp(min=0)
        return table[positions].masked_fill((mask[:, None] * mask[:, None]).bool().logical_not(), 0)

    mask = torch.tensor([0, 1, 1])
    compiled = torch_kiln.compile(model, (mask, X), output_type="tosa", tosa_target="1.0")
    assert_matches(compiled(mask, X), model(mask, X))


def test_a_weight_that_does_not_fit_is_refused():
    weight = torch.tensor([2**40, 1])
    with pytest.raises(ArgumentError, match="do not fit int32"):
        lower(lambda x: x == weight, IDS, tosa_target="1.0")


def test_float64_is_narrowed_only_when_allowed():
    with pytest.raises(LoweringError, match="no float64; the option allow-narrowing"):
        lower(torch.exp, X.double())
    target = TosaTarget(allow_narrowing=True)
    result = torch_kiln.compile(torch.exp, (X.double(),), output_type="tosa", tosa_target=target)(X.double())
    assert result.dtype == torch.float64
    assert_matches(result.float(), X.exp())


def test_version_1_0_needs_static_sizes_which_an_executable_supplies():
    options = {"tosa_target": "1.0", "dynamic_shapes": [{0: Dim("n")}]}
    with pytest.raises(LoweringError, match=r"dynamic sizes need TOSA 1\.1's shape extension"):
        lower(torch.tanh, X, **options)
    model = nn.Linear(3, 2)
    compiled = torch_kiln.compile(model, (X,), output_type="tosa", **options)
    for x in (X, torch.randn(9, 3)):
        assert_matches(compiled(x), model(x))


def test_an_op_outside_the_target_is_named():
    with pytest.raises(LoweringError, match=r"(?s)aten.tanh\(.*pro_fp.*test_tosa.py"):
        lower(lambda x: x.tanh(), X, tosa_target=TosaTarget(profiles=["pro_int"]))


@pytest.mark.parametrize(
    "parts",
    [
        {"version": "2.0"},
        {"profiles": "pro_fp"},
        {"extensions": ["a}"]},
        {"version": "1.0", "extensions": ["int64"]},
    ],
)
def test_a_wrong_target_is_refused(parts):
    with pytest.raises(ArgumentError, match="TOSA"):
        TosaTarget(**parts)


@pytest.mark.parametrize(("model", "x"), [(nn.Conv1d(4, 2, 2), X), (nn.Embedding(4, 3), IDS)])
def test_other_tools_read_the_files(model, x, tmp_path):
    module, text, flatbuffer = lower(model, x), tmp_path / "my é.mlir", tmp_path / "my é.tosa"
    torch_kiln.save_tosa(module, text)
    torch_kiln.save_tosa(module, flatbuffer)
    assert flatbuffer.read_bytes()[4:8] == b"TOSA" and len(list(tmp_path.iterdir())) == 2
    binary = iree.compiler.compile_file(str(text), input_type="tosa", target_backends=["llvm-cpu"])
    answer = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync").forward(x.numpy()).to_host()
    assert_matches(torch.tensor(answer), model(x).detach())
    scripts = Path(sysconfig.get_path("scripts"))
    for tool in filter(None, [scripts / "tosa-opt", scripts / "kiln-opt", shutil.which("mlir-opt-22")]):
        assert "tosa." in subprocess.run([tool, text], capture_output=True, text=True, check=True).stdout


def test_save_tosa_refuses_other_things(tmp_path):
    with pytest.raises(ArgumentError, match="must end in"):
        torch_kiln.save_tosa(lower(torch.tanh, X), tmp_path / "model.onnx")
    with pytest.raises(ArgumentError, match="output_type='tosa'"):
        torch_kiln.save_tosa(torch_kiln.lower(torch.tanh, (X,)), tmp_path / "model.tosa")
    with pytest.raises(torch_kiln.KilnError, match="cannot write"):
        torch_kiln.save_tosa(lower(torch.tanh, X), tmp_path / "missing" / "model.tosa")


@pytest.mark.parametrize("length", [8, 40])
def test_a_static_sort_needs_no_extension(length):
    x, target = torch.randn(2, length), TosaTarget(version="1.0", extensions=[])
    module = torch_kiln.lower(lambda x: tuple(x.sort()), (x,), output_type="tosa", tosa_target=target)
    assert_matches(run_module(module, [x], [x.dtype, torch.int64]), list(x.sort()))
