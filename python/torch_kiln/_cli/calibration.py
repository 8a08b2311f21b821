"""--quantize: calibrates on a file of samples, and reports what the model loses."""

import copy
import inspect
import math
from collections.abc import Sequence
from typing import Any

import click
import torch
from torch.utils import _pytree as pytree

from .._compiler.quantisation import quantized
from .._compiler.quantisation.exporting import Batch, copied, in_eval_mode
from .._compiler.quantisation.integer_tosa import grids_of
from .._runtime import arrays
from ..errors import FileError
from .inputs import read_inputs
from .sources import Options


def _samples(path: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """One array for each of the model's tensors, by position or by name."""
    if not path.lower().endswith((".npy", ".npz")):
        raise click.BadParameter(f"{path} is not a .npy or .npz file", param_hint="--quantize")
    given = read_inputs([path])
    found = dict(zip(tensors, given.args, strict=False)) | given.kwargs
    if found.keys() != tensors.keys() or len(found) != len(given.args) + len(given.kwargs):
        raise FileError(f"{path} must hold one array for each of: {', '.join(tensors)}")
    samples = {name: arrays.copied(found[name], place="cpu") for name in tensors}
    for name, x in samples.items():
        like = tensors[name]
        if (x.shape[1:], x.dim(), x.is_floating_point()) != (
            like.shape[1:],
            like.dim(),
            like.is_floating_point(),
        ):
            raise FileError(
                f"'{name}' in {path} is {arrays.dtype_name(x)} of shape {list(x.shape)}, but the model's is "
                f"{arrays.dtype_name(like)} of {list(like.shape)}; only the first size may differ"
            )
    return {name: x.to(tensors[name].dtype) for name, x in samples.items()}


def _batches(path: str, example: inspect.BoundArguments) -> list[Batch]:
    """Each has the example's sizes, so the last may overlap the one before."""
    tensors = {name: x for name, x in example.arguments.items() if isinstance(x, torch.Tensor) and x.dim()}
    if len(sizes := {len(x) for x in tensors.values()} - {0}) != 1:
        raise click.UsageError(
            "--quantize needs a model whose arguments are tensors with one batch size first"
        )
    samples, (size,) = _samples(path, tensors), sizes
    count, *others = {len(x) for x in samples.values()}
    if others or count < size:
        raise FileError(
            f"the arrays of {path} must have one number of samples, and at least the example's {size}"
        )
    batches = []
    for end in (min(start + size, count) for start in range(0, count, size)):
        batch = copy.copy(example)
        batch.arguments = example.arguments | {name: x[end - size : end] for name, x in samples.items()}
        batches.append((batch.args, batch.kwargs))
    return batches


@torch.no_grad()
def _error(model: Any, narrow: Any, batches: Sequence[Batch]) -> float:
    """The norm of the difference between their float results, over that of the model's."""
    squares = torch.zeros(2, dtype=torch.float64)
    for batch in batches:
        calls = ((x, *copied(batch)) for x in (model, narrow))
        results = (pytree.tree_leaves(x(*args, **kwargs)) for x, args, kwargs in calls)
        for expected, actual in zip(*results, strict=True):
            if isinstance(expected, torch.Tensor) and expected.is_floating_point():
                squares += torch.stack([x.double().square().sum() for x in (actual - expected, expected)])
    return math.sqrt(squares[0] / squares[1])


def quantized_on_file(model: Any, example: inspect.BoundArguments, options: Options) -> torch.fx.GraphModule:
    assert options.quantize
    batches = _batches(options.quantize, example)
    route = "tosa" if options.output_type == "tosa" else "linalg"
    # A GPU takes what any CPU does.
    target = options.target if (options.backend or "cpu").lower() == "cpu" else "x86-64-v2"
    narrow = quantized(model, iter(batches), route, target, options.has_integer_ends)
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    with in_eval_mode(model):
        error = _error(model, narrow, batches)
    click.echo(
        f"In int8, the results for {options.quantize} differ from the float model's by {error:.2%}.", err=True
    )
    for kind, grids in zip(
        ("Input", "Output"), grids_of(narrow) if options.has_integer_ends else (), strict=False
    ):
        for number, grid in enumerate(grids):
            if grid:
                click.echo(f"{kind} {number}: scale {grid.scale!r}, zero point {grid.zero_point}", err=True)
    return narrow
