"""TOSA with the shape extension, which nothing can run until its sizes are substituted."""

from pathlib import Path

import pytest
import torch
import torch_mlir.ir as ir
from torch.export import Dim
from torch.utils import _pytree as pytree

import torch_kiln
from torch_kiln import LoweringError
from torch_kiln._frontend.importer import new_context
from torch_kiln._runtime.arrays import as_real
from torch_kiln._support.kiln_opt import run_pipeline

from .. import cases  # noqa: F401
from ..harness.framework import CASES, SIZES
from ..harness.matching import assert_matches
from ..harness.reference_model import run_module
from ..harness.substitute_sizes import substitute_sizes

GATHER = (Path(__file__).parents[2] / "test/Conversion/LinalgToTosa/gather-dynamic.mlir").read_text()
PIPELINE = "torch-backend-to-tosa-backend-pipeline"
# These mutate, branch or return numbers, so they have no one module for all sizes.
NOT_PLAIN = ("mutate_", "size_results", "size_compared", "branch_", "cond_", "squeeze_dynamic")
# PyTorch traces pinv for wide matrices or for tall ones, so this runs at sizes of the same kind.
RUNS = {"matrix_oblong_dynamic": 0}
REFUSED = {
    "arange_to_fraction": "TOSA computes sizes only from other sizes, not from floats",
    "integer_linear_per_token_float64": "TOSA has no float64",
    "layers_ctc_loss": "a TOSA loop cannot take a size from outside",
    "layers_embedding_max_norm": "lower refuses a model that changes its weights",
    "layers_resize_bytes": "TOSA computes sizes only from other sizes, not from floats",
    "size_rounded": "TOSA computes sizes only from other sizes, not from floats",
    "data_dependent_selection": "TOSA computes sizes only from other sizes, not from data",
}


@pytest.mark.parametrize(
    ("shape", "index_shape"), [((3, 4, 5), (3, 4, 2)), ((2, 6, 9), (1, 5, 11)), ((1, 1, 1), (1, 1, 3))]
)
def test_dynamic_gather(shape, index_shape):
    x, index = torch.randn(shape), torch.randint(shape[-1], index_shape)
    sizes = ",".join("x".join(map(str, sizes)) for sizes in (shape, index_shape))
    fixed = ir.Module.parse(
        run_pipeline(GATHER, f"func.func(torch-fix-sizes{{sizes={sizes}}})", PIPELINE), new_context()
    )
    dynamic = ir.Module.parse(run_pipeline(GATHER, PIPELINE), new_context())
    assert "tosa.dim" in str(dynamic) and "?" not in str(fixed)
    substitute_sizes(dynamic, [shape, index_shape])
    for module in (fixed, dynamic):
        assert_matches(run_module(module, [x, index], [x.dtype]), [x.gather(-1, index)])


def _dynamic_cases():
    for name, case in CASES.items():
        if any(size in SIZES for x in case.inputs for size in x.shape) and not name.startswith(NOT_PLAIN):
            refusal = pytest.mark.xfail(name in REFUSED, reason=REFUSED.get(name, ""), raises=LoweringError)
            yield pytest.param(name, marks=refusal)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", list(_dynamic_cases()))
def test_dynamic_case(name):
    torch.manual_seed(0)
    model, recipes, dims = CASES[name].build(), CASES[name].inputs, {size: Dim(size) for size in SIZES}
    dynamic = [[dims.get(size) for size in x.shape] for x in recipes]
    module = torch_kiln.lower(model, [x.make(0) for x in recipes], output_type="tosa", dynamic_shapes=dynamic)
    assert "?" in str(module.body.operations[0].type)
    inputs = [x.make(RUNS.get(name, 2)) for x in recipes]
    substitute_sizes(module, [as_real(x).shape for x in inputs])
    with torch.no_grad():
        expected = pytree.tree_leaves(model(*inputs))
    assert_matches(run_module(module, inputs, [x.dtype for x in expected]), expected)
