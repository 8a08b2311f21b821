"""Complex arguments, results, weights and buffers."""

import copy

import numpy as np
import pytest
import torch
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.matching import assert_matches, relative_error
from torch_kiln import CaptureError, ExecutionError, LoweringError


def draw(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


class Filter(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.mix = torch.nn.Linear(4, 3, dtype=dtype).requires_grad_(False)
        self.register_buffer("gain", draw(3, dtype=dtype).conj())
        self.register_buffer("total", draw(3, dtype=dtype))

    def forward(self, z):
        self.total += self.mix(z).sum(0)
        return self.mix(z) * self.gain + self.total * torch.tensor(2j), z.sum(), self.gain.imag + 1


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_weights_and_state_compile_and_load(dtype, tmp_path):
    eager = Filter(dtype)
    model = copy.deepcopy(eager)
    compiled = torch_kiln.compile(model, (draw(2, 4, dtype=dtype),), dynamic_shapes=[{0: Dim("n", min=2)}])
    for z in draw(2, 4, dtype=dtype), draw(4, 5, dtype=dtype).mH:
        assert_matches(compiled(z), eager(z))
    assert_matches(model.total, eager.total)

    compiled.save(tmp_path / "filter.kiln")
    loaded = torch_kiln.load(tmp_path / "filter.kiln")
    for z in draw(3, 4, dtype=dtype), draw(4, 3, dtype=dtype).T:
        results = loaded(z.numpy())
        assert all(isinstance(x, np.ndarray) for x in results)
        assert_matches(tuple(map(torch.from_numpy, results)), eager(z))


def test_a_conjugate_view_is_changed_in_place():
    z = draw(3)
    expected = (z.conj() * 2j).conj()
    torch_kiln.compile(lambda z: z.mul_(2j).abs(), backend="reference")(z.conj())
    assert_matches(z, expected)


def test_control_flow_carries_complex_values():
    def model(z):
        z = torch.cond(z.real.sum() > 0, lambda z: z * 1j, lambda z: z + 1, (z,))
        return torch.while_loop(lambda i, z: i < 2, lambda i, z: (i + 1, z * z), (torch.tensor(0), z))[1]

    compiled, z = torch_kiln.compile(model, backend="reference"), torch.tensor([1 + 0.5j, -0.25j])
    assert_matches([compiled(z), compiled(-z)], [(z * 1j) ** 4, (1 - z) ** 4])


def test_loops_and_branches_take_views_of_complex_values():
    def step(i, z):
        return i + 1, torch.cond(i > 0, lambda z: z.conj() * z.imag, lambda z: z[0] + z / 2j, (z,))

    def model(z):
        return torch.while_loop(lambda i, z: (i < 2) & (z.real.sum() != 0), step, (torch.tensor(0), z))[1]

    z = draw(3)
    first = z[0] + z / 2j
    assert_matches(torch_kiln.compile(model, backend="reference")(z), first.conj() * first.imag)


def test_numbers_that_are_known_only_when_it_runs():
    def model(z):
        return z * z.real[0].item(), z / z.size(0), z ** z.size(0), z[(z.imag[0] > 0).long().item()] + 1j

    compiled = torch_kiln.compile(
        model, (draw(3),), dynamic_shapes=[{0: Dim("n", min=2)}], backend="reference"
    )
    for z in draw(2), draw(4):
        assert_matches(compiled(z), model(z))


def test_results_lie_in_memory_as_in_eager():
    def model(z):
        return z.T.angle().as_strided((2, 2), (1, 2)), (1 / z.T).T.view(-1), torch.fft.fft(z).view(-1)

    z = draw(3, 4)
    assert_matches(torch_kiln.compile(model, backend="reference")(z), model(z))


def test_random_values_have_two_independent_parts():
    z = torch_kiln.compile(lambda: draw(20000), backend="reference")()
    torch.testing.assert_close(torch.view_as_real(z).T.cov(), torch.eye(2) / 2, rtol=0, atol=0.05)


@pytest.mark.parametrize("length", [2**17, 100003])
def test_long_transforms_keep_their_precision(length):
    z = draw(length)
    exact = torch.fft.fft(z.cdouble()).cfloat()
    assert relative_error(torch_kiln.compile(lambda z: torch.fft.fft(z))(z), exact) < 2e-6


def test_istft_checks_its_window():
    compiled = torch_kiln.compile(lambda z, w: torch.istft(z, 4, 4, window=w), backend="reference")
    with pytest.raises(ExecutionError, match="add up to zero"):
        compiled(draw(3, 5), torch.hann_window(4))


def test_a_transformed_size_must_be_static():
    with pytest.raises(CaptureError, match=f"declared dynamic, but tracing fixed it to 6.*{__file__}"):
        torch_kiln.lower(lambda z: torch.fft.fft(z), (draw(6),), dynamic_shapes=[{0: Dim("n")}])


def test_an_op_without_a_complex_form_is_refused():
    with pytest.raises(LoweringError, match=rf"linalg_cholesky_ex.* for complex tensors\s+at {__file__}"):
        torch_kiln.lower(lambda z: torch.linalg.cholesky(z), (draw(2, 2),))


@pytest.mark.parametrize("output_type", ["raw", "torch", "linalg", "tosa"])
def test_lower_shows_the_parts_as_a_last_size(output_type):
    module = torch_kiln.lower(lambda z: z * 1j, (draw(3),), output_type=output_type)
    parts = "tensor<3x2xf32>" if output_type in ("linalg", "tosa") else "!torch.vtensor<[3,2],f32>"
    assert str(module.body.operations[0].type) == f"({parts}) -> {parts}"
    assert "complex<" not in str(module)


SPECIAL = [0.0, -0.0, 1.0, -2.0, 89.0, -89.0, 3e38, torch.inf, -torch.inf, torch.nan]
ELEMENTARY = "exp log log1p sqrt sigmoid sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh".split()


def assert_parts_match(function, z):
    assert_matches(*(torch.view_as_real(f(z)) for f in (torch_kiln.compile(function), function)))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", ELEMENTARY)
def test_functions_where_a_part_is_not_finite_or_overflows(name):
    assert_parts_match(getattr(torch, name), torch.tensor([complex(x, y) for x in SPECIAL for y in SPECIAL]))


def test_arithmetic_where_a_part_is_not_finite():
    z = [complex(x, y) for x in (0, 1.5, -torch.inf, torch.nan) for y in (0, -2, torch.inf, torch.nan)]
    ops = (torch.add, torch.mul, torch.div, torch.pow)
    assert_parts_match(lambda z: torch.stack([op(z[:, None], z) for op in ops]), torch.tensor(z))
