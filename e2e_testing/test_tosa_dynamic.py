"""TOSA with the shape extension, which nothing can run until its sizes are substituted."""

from pathlib import Path

import pytest
import torch
import torch_mlir.ir as ir
from torch.export import Dim
from torch.utils import _pytree as pytree

import torch_kiln
from torch_kiln._import import new_context
from torch_kiln._native import run_pipeline

from . import cases  # noqa: F401
from .framework import CASES, SIZES, assert_matches
from .reference_model import run_module
from .substitute_sizes import substitute_sizes

GATHER = (Path(__file__).parents[1] / "test/Conversion/TorchToTosa/gather-dynamic.mlir").read_text()
PIPELINE = "torch-backend-to-tosa-backend-pipeline"
# These mutate, branch or return numbers, so they have no one module for all sizes.
NOT_PLAIN = ("mutate_", "size_results", "size_compared", "branch_", "cond_", "squeeze_dynamic")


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


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, case in CASES.items()
        if any(size in SIZES for x in case.inputs for size in x.shape) and not name.startswith(NOT_PLAIN)
    ],
)
def test_dynamic_case(name):
    torch.manual_seed(0)
    model, recipes, dims = CASES[name].build(), CASES[name].inputs, {size: Dim(size) for size in SIZES}
    dynamic = [[dims.get(size) for size in x.shape] for x in recipes]
    module = torch_kiln.lower(model, [x.make(0) for x in recipes], output_type="tosa", dynamic_shapes=dynamic)
    assert "?" in str(module.body.operations[0].type)
    inputs = [x.make(2) for x in recipes]
    substitute_sizes(module, [x.shape for x in inputs])
    with torch.no_grad():
        expected = pytree.tree_leaves(model(*inputs))
    assert_matches(run_module(module, inputs, [x.dtype for x in expected]), expected)


UNFINISHED = {
    "substitute_sizes cannot yet give sizes to a TOSA loop": "layers_lstm_dynamic_length "
    "layers_gru_dynamic_length matrix_solvers_dynamic scan_dynamic loop_with_two_dynamic_results "
    "sort_dynamic special_loops",
    "this test does not pass complex tensors as pairs": "complex_arguments_and_weights",
    "lower refuses a model that changes its weights": "layers_embedding_max_norm",
    "it is refused for TOSA with dynamic sizes": "layers_resize_bytes matrix_oblong_dynamic "
    "data_dependent_selection",
    "kiln-opt crashes on it, which is a bug": "layers_ctc_loss",
}


@pytest.fixture(autouse=True)
def _expect_unfinished(request):
    for reason, names in UNFINISHED.items():
        if request.node.name in (f"test_dynamic_case[{name}]" for name in names.split()):
            request.applymarker(pytest.mark.xfail(reason=reason))
