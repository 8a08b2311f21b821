"""Scripts written for the torch_mlir.compile of 2022-23."""

import pytest
import torch
import torch_mlir
from torch import nn
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch_mlir import ExampleArgs, OutputType, TensorPlaceholder

from e2e_testing.harness.matching import assert_matches
from torch_kiln import ArgumentError, Executable

X = torch.randn(2, 3)


class TwoMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 4)

    def forward(self, x):
        return self.linear(x).softmax(1)

    @torch.jit.export
    def doubled(self, x, y):
        return (x + y) * 2


def types(module):
    return {function.name.value: str(function.type) for function in module.body.operations}


@pytest.mark.parametrize("example", [X, [X], (X,), TensorPlaceholder([2, 3], torch.float32)])
def test_the_default_is_the_torch_dialect(example):
    module = torch_mlir.compile(
        TwoMethods(), example, use_tracing=True, ignore_traced_shapes=True, use_make_fx=True
    )
    assert types(module) == {"forward": "(!torch.vtensor<[2,3],f32>) -> !torch.vtensor<[2,4],f32>"}


@pytest.mark.parametrize(
    "name", ["linalg-on-tensors", "LINALG_ON_TENSORS", "Linalg", OutputType.LINALG_ON_TENSORS]
)
def test_spellings_of_an_output_type(name):
    assert OutputType.get(name) is OutputType.LINALG_ON_TENSORS
    for module in (torch_mlir.compile(nn.Tanh(), X, name), torch_mlir.compile(nn.Tanh(), X, backend=name)):
        assert "math.tanh" in module.operation.get_asm()


def test_placeholders_declare_dynamic_sizes():
    cnn = nn.Sequential(*(nn.Conv2d(3, 3, 3, stride=2) for _ in range(3)))
    module = torch_mlir.compile(cnn, TensorPlaceholder([-1, 3, -1, -1], torch.float32), "linalg-on-tensors")
    assert types(module) == {"forward": "(tensor<?x3x?x?xf32>) -> tensor<?x3x?x?xf32>"}
    model, x = TwoMethods(), torch.randn(7, 3)
    compiled = torch_mlir.compile(
        torch.jit.script(model), TensorPlaceholder.like(X[:1], dynamic_axes=[0]), backend="cpu"
    )
    assert isinstance(compiled, Executable)
    assert_matches(compiled(x), model(x))


@pytest.mark.parametrize("wrap", [lambda model: model, torch.jit.script])
def test_example_args_name_several_methods(wrap):
    examples = ExampleArgs().add_method("forward", X).add_method("doubled", [X, X])
    assert types(torch_mlir.compile(wrap(TwoMethods()), examples, output_type="linalg-on-tensors")) == {
        "forward": "(tensor<2x3xf32>) -> tensor<2x4xf32>",
        "doubled": "(tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>",
    }


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (nn.Softmax(1), "aten._softmax"),
        (nn.Hardswish(), "aten.hardswish"),
        (nn.Linear(3, 2), "aten.linear"),
        (nn.Sequential(nn.Unflatten(1, (3, 1)), nn.Flatten()), "aten.flatten.using_ints"),
    ],
)
def test_backend_legal_ops_stay_whole(model, name):
    assert f"torch.{name} " not in str(torch_mlir.compile(model, X))
    assert f"torch.{name} " in str(torch_mlir.compile(model, X, backend_legal_ops=[f"torch.{name}"]))


def test_the_make_fx_and_script_recipe(capsys):
    model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.GELU())
    graph = make_fx(model, decomposition_table=get_decompositions([torch.ops.aten.native_layer_norm]))(X)
    for node in graph.graph.nodes:
        node.target = getattr(node.target, "overloadpacket", node.target)
    graph.recompile()
    script = torch.jit.script(graph)
    module = torch_mlir.compile(script, [X], output_type=OutputType.LINALG_ON_TENSORS, verbose=True)
    assert "linalg.matmul" in module.operation.get_asm(large_elements_limit=10)
    assert "torch.aten.addmm" in capsys.readouterr().err
    assert_matches(torch_mlir.compile(script, [X], backend="cpu")(X + 1), model(X + 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_type": "mhlo"}, "use output_type='stablehlo'"),
        ({"backend": "MHLO"}, "use output_type='stablehlo'"),
        ({"output_type": "onnx"}, "unknown output_type 'onnx'"),
        ({"output_type": "torch", "backend": "linalg"}, "contradicts"),
        ({"output_type": "linalg", "backend_legal_ops": ["aten.t"]}, "only valid with the torch output type"),
        ({"backend_legal_ops": ["aten.t},cse{"]}, "is not an operator's name"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ArgumentError, match=message):
        torch_mlir.compile(nn.Tanh(), X, **options)


def test_the_rest_of_torch_mlir_is_still_there():
    from torch_mlir import execution_engine, fx

    assert callable(fx.export_and_import) and execution_engine.ExecutionEngine
