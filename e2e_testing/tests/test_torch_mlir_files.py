"""The torch-dialect files that torch-mlir writes for the op cases and the benchmark models, run by us."""

import copy
import dataclasses
import zlib

import pytest
import torch
from torch.utils import _pytree as pytree

from torch_kiln import ArgumentError, ExecutionError
from torch_kiln._cli.mlir_source import MlirSource
from torch_kiln._cli.sources import Options

from .. import cases  # noqa: F401
from ..harness.framework import CASES, SIZES
from ..harness.matching import assert_matches, relative_error
from ..harness.peer import emitted, emitted_for
from ..models.workloads import WORKLOADS

# The ops of these cases arrive only in such files, so they are not sampled.
ALWAYS = """addmm_truncates_factors_of_ints as_strided_write data_dependent_selection diagonal gather_empty
    interpolate_dynamic isfinite layers_bilinear layers_embedding_bag layers_scale_keeps_or_doubles_size
    masked_scatter matrix_addbmm norms scatter_reductions sort_dynamic topk unfold var_dynamic
    view_as_other_dtype complex_arguments_and_weights complex_moves_and_reductions complex_rotary_embedding
    complex_of_files fft_float64 fft_large_prime layers_adaptive_max_pool_dividing direct_bag_max""".split()
NEVER_WRITTEN = {"softmax_degenerate": "torch-mlir does not end"}
LIMITS = {
    name: pytest.mark.xfail(reason=reason, raises=error)
    for reason, error, names in [
        (
            "the file asserts that its windows are all alike",
            ExecutionError,
            "layers_adaptive_max_pool_dynamic",
        ),
        ("only tensors can be results of a file that is run", ArgumentError, "size_results"),
        (
            "the file itself differs from eager",
            AssertionError,
            """direct_bag_sum_with_empty_list layers_scale_keeps_or_doubles_size
            layers_soft_margin_overflows_float16""",
        ),
    ]
    for name in names.split()
}


def _compiled(module, folder):
    (path := folder / "model.mlir").write_text(str(module))
    return MlirSource(str(path), {}, Options(*[None] * len(dataclasses.fields(Options)))).executable()


def _parameter(name):
    marks = ([] if name in ALWAYS else [pytest.mark.sampled(64)]) + ([LIMITS[name]] if name in LIMITS else [])
    return pytest.param(CASES[name], id=name, marks=marks)


@pytest.mark.parametrize("case", [_parameter(name) for name in CASES if name not in NEVER_WRITTEN])
def test_op(case, tmp_path):
    torch.manual_seed(zlib.crc32(case.name.encode()))
    model = case.build()
    try:
        module = emitted_for(case, copy.deepcopy(model))
    except Exception as error:
        assert case.name not in ALWAYS
        pytest.skip(f"torch-mlir cannot write it: {type(error).__name__}")
    compiled = _compiled(module, tmp_path)
    is_dynamic = any(size in SIZES for x in case.inputs for size in x.shape)
    # torch.export takes dynamic sizes to be at least 2, which those of the second run are not.
    for run in (0, 2) if is_dynamic else (0,):
        inputs = [x.make(run) for x in case.inputs]
        with torch.no_grad():
            expected = pytree.tree_leaves(model(*copy.deepcopy(inputs)))
        assert_matches(pytree.tree_leaves(compiled(*inputs))[-len(expected) :], expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", WORKLOADS)
def test_benchmark_model(name, tmp_path):
    model, draw = WORKLOADS[name].load(), WORKLOADS[name].draw_input
    compiled, batch = _compiled(emitted(model, [draw()]), tmp_path), draw()
    with torch.no_grad():
        assert relative_error(compiled(batch), model(batch)) < 1e-4
