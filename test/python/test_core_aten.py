"""Every op that PyTorch tags as core."""

import re
from pathlib import Path

import pytest
import torch

import torch_kiln
from e2e_testing.harness.matching import assert_matches
from torch_kiln._frontend import decompositions
from torch_kiln._frontend.decompositions import decomposition_table, operator_name
from torch_kiln._support.kiln_opt import lowerable_operators

aten = torch.ops.aten
# Capture rewrites these before, or after, it uses the table.
ELSEWHERE = {
    aten.atan2.out: lambda op, x: op(x, x.flip(-1), out=torch.empty_like(x)),
    aten.resize_.default: lambda op, x: op(x.clone(), [2, 5]),
    aten.sym_numel.default: lambda op, x: x * op(x),
    aten.sym_storage_offset.default: lambda op, x: x * op(x.clone()[1]),
    aten.upsample_bilinear2d.vec: lambda op, x: op(x, [5, 6], False, None),
    aten.upsample_nearest2d.vec: lambda op, x: op(x, None, [2.0, 1.5]),
    aten._fft_r2c.default: lambda op, x: op(x, [3], 0, True),
    aten._fft_c2r.default: lambda op, x: op(torch.fft.rfft(x), [3], 2, 4),
    aten._native_batch_norm_legit.default: lambda op, x: op(
        x, None, None, torch.zeros(3), torch.ones(3), True, 0.1, 1e-5
    ),
    aten.rand.default: lambda op, x: op(x.shape).floor(),
    aten.randn.default: lambda op, x: op(x.shape).abs() < 10,
    aten.randperm.default: lambda op, x: op(9).sort().values,
}


def test_each_has_a_lowering_or_a_decomposition():
    names = [
        x.removeprefix("aten::") for x in torch._C._dispatch_get_all_op_names() if x.startswith("aten::")
    ]
    ops = [getattr(getattr(aten, a), b or "default") for a, _, b in (x.partition(".") for x in names)]
    core = {op for op in ops if torch.Tag.core in op.tags}
    assert len(core) > 150
    rest = core - decomposition_table().keys() - ELSEWHERE.keys()
    assert set(map(operator_name, rest)) - lowerable_operators() == set()


@pytest.mark.parametrize("op", ELSEWHERE, ids=str)
def test_those_that_capture_rewrites(op):
    def model(x):
        return ELSEWHERE[op](op, x)

    x = torch.randn(2, 3, 4, 4)
    assert_matches(torch_kiln.compile(model, (x,))(x), model(x))


def test_the_package_imports_each_module_that_registers_a_rule():
    folder = Path(decompositions.__file__).parent
    registers = re.compile(
        r"^\s*(\w+ = |@)?(decomposes\w*|computes|expands|borrow|real_function)\(", re.MULTILINE
    )
    helpers = {"approximation", "parts"}
    found = {path.stem for path in folder.glob("*/*.py") if registers.search(path.read_text())} - helpers
    assert len(found) > 30
    assert found - vars(decompositions).keys() == set()
