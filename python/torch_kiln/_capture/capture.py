"""Two traces: one of the model as it is, and one that makes that graph functional and decomposes it."""

import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from .._runtime.arguments import Arguments
from .._runtime.interface import Interface, Output
from .._runtime.results import ResultTemplate
from ..errors import CaptureError, KilnError
from . import origins, torchscript
from .decompositions import BEFORE_FUNCTIONALIZATION, Table, decomposition_table
from .dynamic_shapes import FakeInputs, formula
from .model import Model
from .randomness import RandomSource
from .weights import Weight, attributes_kept, lift_weights

aten = torch.ops.aten
# make_fx patches classes for the whole process while it runs.
_TRACING = threading.RLock()


@dataclass(frozen=True)
class Captured:
    graph: torch.fx.GraphModule
    """Its inputs and outputs are as `Interface` describes."""
    weights: list[Weight]
    """The graph's last inputs."""
    interface: Interface
    has_data_dependent_outputs: bool


def _trace(
    function: Callable[..., Any], inputs: Sequence[torch.Tensor], table: Table
) -> torch.fx.GraphModule:
    def with_origins(tensors: Sequence[torch.Tensor]) -> Any:
        origins.record_origins()
        return function(*tensors)

    traced = make_fx(with_origins, table, tracing_mode="symbolic", _allow_non_fake_inputs=True)(list(inputs))
    traced.graph.set_codegen(torch.fx.graph.CodeGen())
    return traced


def _as_tensor(result: Any) -> torch.Tensor:
    if isinstance(result, torch.SymBool):
        return torch.scalar_tensor(torch.sym_ite(result, 1, 0), dtype=torch.bool)
    if isinstance(result, torch.Tensor):
        return result
    return torch.scalar_tensor(
        result, dtype=torch.int64 if isinstance(result, torch.SymInt) else torch.float64
    )


def _trace_model(
    model: Model, arguments: Arguments, fakes: FakeInputs, inputs: list[torch.Tensor]
) -> tuple[torch.fx.GraphModule, ResultTemplate]:
    templates = []

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(tensors[:-1])
        bound = arguments.bound([next(remaining) if isinstance(x, torch.Tensor) else x for x in fakes.leaves])
        with torchscript.interpreted(), attributes_kept(model.module):
            templates.append(ResultTemplate(model.function(*bound.args, **bound.kwargs)))
        return [_as_tensor(result) for result in templates[0].computed]

    return _trace(call, inputs, BEFORE_FUNCTIONALIZATION), templates[0]


def _return_mutations(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Replaces the copies into inputs that functionalization leaves with extra outputs."""
    output, mutated = graph.output_node(), []
    results = list(output.args[0])  # type: ignore[arg-type]
    for write in list(graph.find_nodes(op="call_function", target=aten.copy_.default)):
        target, value = write.args[:2]
        if target.meta["val"].shape != value.meta["val"].shape:
            raise CaptureError("the model changes the shape of an input in place")
        mutated.append(target)
        results.append(value)
        write.replace_all_uses_with(value)
        graph.erase_node(write)
    output.args = (results,)
    return mutated


def _inline_number(graph: torch.fx.Graph, node: torch.fx.Node, tensor: torch.Tensor) -> None:
    """Lets the compiler see a weight of one element."""
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        number = graph.call_function(
            aten.full.default, (list(tensor.shape), tensor.item()), {"dtype": tensor.dtype}
        )
    number.meta["val"] = node.meta["val"]
    node.replace_all_uses_with(number)


def _capture(
    model: Model, arguments: Arguments, dynamic_shapes: Any, kept_ops: Collection[str], with_seed: bool
) -> Captured:
    fakes = FakeInputs(arguments, dynamic_shapes)
    with fakes.mode:
        seed = torch.empty((), dtype=torch.int64)
    inputs = [*(leaf for leaf in fakes.leaves if isinstance(leaf, torch.Tensor)), seed]
    traced, results = _trace_model(model, arguments, fakes, inputs)
    weights = lift_weights(traced, model.module)

    table = decomposition_table(kept_ops) | (RandomSource(seed).decompositions() if with_seed else {})
    fake_weights = [fakes.mode.from_tensor(weight.tensor.detach(), static_shapes=True) for weight in weights]
    functional = _trace(torch.func.functionalize(traced), inputs + fake_weights, table)
    fakes.require_dynamic()

    graph = functional.graph
    mutated = _return_mutations(graph)
    graph.eliminate_dead_code()
    placeholders = list(graph.find_nodes(op="placeholder"))
    seed_node = placeholders[len(inputs) - 1]
    state, frozen = [], []
    for node, weight in zip(placeholders[len(inputs) :], weights, strict=True):
        if node in mutated:
            seed_node.prepend(node)
            state.append(weight.tensor)
        elif weight.tensor.numel() == 1 and not weight.tensor.is_complex():
            _inline_number(graph, node, weight.tensor)
        if node.users and node not in mutated:
            frozen.append(weight)
    for node in placeholders[len(inputs) - 1 :]:
        if not node.users and node not in mutated:
            graph.erase_node(node)
    changing = {tensor.untyped_storage().data_ptr() for tensor in state}
    for weight in frozen:
        if weight.tensor.untyped_storage().data_ptr() in changing:
            raise CaptureError(f"'{weight.name}' shares memory with a tensor that the model changes in place")

    outputs = [node.meta["val"] for node in graph.output_node().args[0]]  # type: ignore[union-attr]
    order = list(graph.find_nodes(op="placeholder"))
    order.sort()
    interface = Interface(
        structure=arguments.structure,
        parameters=fakes.parameters,
        guards=fakes.guards(),
        state=tuple(state),
        takes_seed=bool(seed_node.users),
        outputs=tuple(Output(x.dtype, tuple(map(formula, x.shape))) for x in outputs),
        results=results,
        mutated=tuple(map(order.index, mutated)),
    )
    return Captured(functional, frozen, interface, any(free_unbacked_symbols(x.shape) for x in outputs))


def capture(
    model: Model,
    arguments: Arguments,
    dynamic_shapes: Any = None,
    *,
    kept_ops: Collection[str] = (),
    with_seed: bool = False,
) -> Captured:
    """With `with_seed`, random ops become functions of a seed input."""
    arguments.key()
    try:
        # Size-oblivious tracing guards on a size being 1 only where the answer depends on it.
        with (
            _TRACING,
            torch.inference_mode(False),
            torch.no_grad(),
            shape_config.patch(backed_size_oblivious=True),
        ):
            return _capture(model, arguments, dynamic_shapes, kept_ops, with_seed)
    except KilnError:
        raise
    except Exception as error:
        origin = origins.innermost_in("".join(traceback.format_tb(error.__traceback__)))
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, GuardOnDataDependentSymNode):
            cause = "Python control flow depends on a tensor's value; use torch.cond, torch.where or torch.while_loop"
        raise CaptureError(f"tracing the model failed{f' at {origin}' if origin else ''}: {cause}") from error
