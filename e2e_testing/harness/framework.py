"""States a comparison with eager PyTorch in a line, and runs it on a target.

case("add_broadcast", torch.add, floats(2, 3), floats(3))
"""

import copy
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

import torch_kiln
from torch_kiln._frontend.capture.arguments import Arguments

from .matching import assert_matches
from .reference_model import on_reference_model


def on(backend: str, output_type: str = "linalg", target: str | None = None) -> Callable[..., Any]:
    return lambda model, args, dynamic: torch_kiln.compile(
        model, args, backend=backend, target=target, output_type=output_type, dynamic_shapes=dynamic
    )


def quickly(model: Any, *args: Any, **options: Any) -> Any:
    """Compiles for the reference backend, for a test that is not about the kernels."""
    return torch_kiln.compile(model, *args, backend="reference", **options)


def counted(monkeypatch: Any, owner: Any, name: str) -> list[str]:
    """A list that grows with each call of that function."""
    calls, function = list[str](), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or function(*args))
    return calls


# A target turns a model, its examples and its dynamic shapes into something to call.
TARGETS: dict[str, Callable[..., Callable[..., Any]]] = {
    "cpu": on("cpu"),
    "reference": on("reference"),
    "vulkan": on("vulkan"),
    "vulkan_baseline": on("vulkan", target="baseline"),
    "cuda": on("cuda"),
    "tosa": on("cpu", "tosa"),
    "tosa_vulkan": on("vulkan", "tosa"),
    "tosa_cuda": on("cuda", "tosa"),
    "stablehlo": on("cpu", "stablehlo"),
    "reference_model": lambda model, args, dynamic: on_reference_model(model, torch_kiln.TosaTarget()),
}

# The values that a named size takes. The first are the example's.
SIZES = {"n": (3, 1, 5), "m": (4, 7, 2), "s": (9, 33, 16)}


@dataclass(frozen=True)
class Input:
    """A recipe for a tensor. A size given as a key of SIZES is dynamic."""

    shape: Sequence[int | str]
    draw: Callable[[list[int]], torch.Tensor]

    def make(self, run: int) -> torch.Tensor:
        return self.draw([SIZES[size][run] if isinstance(size, str) else size for size in self.shape])


def floats(*shape: int | str, dtype: torch.dtype = torch.float32) -> Input:
    return Input(shape, lambda sizes: torch.randn(sizes, dtype=torch.float64).to(dtype))


def between(low: float, high: float, *shape: int | str, dtype: torch.dtype = torch.float32) -> Input:
    return Input(shape, lambda sizes: (torch.rand(sizes, dtype=torch.float64) * (high - low) + low).to(dtype))


def ints(low: int, high: int, *shape: int | str, dtype: torch.dtype = torch.int64) -> Input:
    """From `low` up to `high`, exclusive."""
    return Input(shape, lambda sizes: torch.randint(low, high, sizes, dtype=dtype))


def bools(*shape: int | str) -> Input:
    return Input(shape, lambda sizes: torch.rand(sizes) < 0.5)


def exactly(values: Any, dtype: torch.dtype | None = None) -> Input:
    tensor = torch.as_tensor(values, dtype=dtype)
    return Input(tensor.shape, lambda _: tensor.clone())


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Any]
    inputs: Sequence[Input]


CASES: dict[str, Case] = {}


def _register(new: Case) -> None:
    if CASES.setdefault(new.name, new) is not new:
        raise ValueError(f"two cases are named {new.name}")


def case(name: str, function: Callable[..., Any], *inputs: Input) -> None:
    _register(Case(name, lambda: function, inputs))


def module_case(name: str, build: Callable[[], torch.nn.Module], *inputs: Input) -> None:
    """For a module with weights. It is built when the case runs, and put in eval mode."""
    _register(Case(name, lambda: randomized(build()), inputs))


def randomized(module: torch.nn.Module) -> torch.nn.Module:
    """Moves normalisation layers off their initial ones and zeros, which would hide mistakes."""
    for name, tensor in module.state_dict().items():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("var", "weight")) else (-0.5, 0.5)))
    return module.eval()


def compile_case(tested: Case, target: Callable[..., Any]) -> tuple[Any, Any]:
    """The eager model and the compiled one."""
    torch.manual_seed(zlib.crc32(tested.name.encode()))
    model = tested.build()
    dims = {name: Dim(name) for name in SIZES}
    dynamic = [
        {axis: dims[size] for axis, size in enumerate(x.shape) if isinstance(size, str)}
        for x in tested.inputs
    ]
    return model, target(copy.deepcopy(model), tuple(x.make(0) for x in tested.inputs), dynamic)


def inputs_of(tested: Case) -> list[list[torch.Tensor]]:
    """Others than the examples, at each set of dynamic sizes."""
    is_dynamic = any(isinstance(size, str) for x in tested.inputs for size in x.shape)
    return [[x.make(run) for x in tested.inputs] for run in range(3 if is_dynamic else 1)]


def save_for(compiled: Any, calls: Sequence[Sequence[Any]], path: Path) -> None:
    """With the code for each of the calls, none of which is run."""
    for args in calls:
        compiled.trace_for(Arguments.bind(compiled._signature, args, {}))
    compiled.save(path)


def run_case(tested: Case, target: str) -> None:
    model, compiled = compile_case(tested, TARGETS[target])
    for inputs in inputs_of(tested):
        eager_inputs = copy.deepcopy(inputs)
        with torch.no_grad():
            assert_matches(compiled(*inputs), model(*eager_inputs))
        assert_matches(inputs, eager_inputs)
