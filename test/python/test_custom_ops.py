import pytest
import torch

import torch_kiln
from e2e_testing.harness.matching import assert_matches

X = torch.tensor([[1.0, -2], [3, 4]])


def custom_op(name):
    @torch.library.custom_op(f"kiln_custom::{name}", mutates_args=())
    def op(x: torch.Tensor, by: float) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * by + 1)

    op.register_fake(lambda x, by: torch.empty_like(x))
    return op


def test_registered_decomposition():
    op = custom_op("decomposed")
    with pytest.raises(torch_kiln.LoweringError, match=r"kiln_custom\.decomposed"):
        torch_kiln.compile(lambda x: op(x, 2.0), (X,))
    torch_kiln.register_decomposition(op)(lambda x, by: (x * by).add_(1))
    assert_matches(torch_kiln.compile(lambda x: op(x, 2.0))(X), op(X, 2.0))


@pytest.mark.parametrize("op", [torch.add, torch.ops.aten.add, torch.ops.aten.linear.default])
def test_decomposition_needs_an_overload_that_tracing_sees(op):
    with pytest.raises(torch_kiln.ArgumentError):
        torch_kiln.register_decomposition(op)


def test_kept_ops_stay_whole():
    op = custom_op("kept")
    kept = ["aten.linear", torch.ops.aten.sort.default, torch.ops.kiln_custom.kept.default]
    module = torch_kiln.lower(
        lambda x: op(torch.nn.functional.linear(x, x).sort()[0], 2.0), (X,), keep_ops=kept
    )
    assert all(f"torch.{name}" in str(module) for name in ("aten.linear", "aten.sort", "kiln_custom.kept"))
    with pytest.raises(torch_kiln.ArgumentError, match="applies to the torch dialect"):
        torch_kiln.lower(torch.neg, (X,), output_type="linalg", keep_ops=kept)


def test_sparse_result_is_refused():
    with pytest.raises(torch_kiln.LoweringError, match="only dense tensors"):
        torch_kiln.compile(torch.Tensor.to_sparse, (X,))


def test_as_strided_needs_plain_arguments():
    compiled = torch_kiln.compile(lambda x: x.as_strided((2,), (1,)), (X,), backend="reference")
    with pytest.raises(torch_kiln.ArgumentError, match="uses as_strided"):
        compiled(X.T)
