"""`nn.TransformerEncoder` has zeros at padded positions just where eager uses nested tensors."""

import contextlib

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.framework import randomized
from e2e_testing.harness.matching import assert_matches

MASKS = {
    "trailing": [[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]],
    "in every row": [[0, 0, 1, 1, 1], [0, 0, 0, 1, 1]],
    "a whole row": [[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]],
    "a gap": [[0, 0, 0, 1, 1], [0, 1, 0, 0, 0]],
    "a gap and a whole row": [[1, 1, 1, 1, 1], [0, 1, 0, 0, 0]],
    "none": [[0] * 5] * 2,
}
PADDING = torch.tensor(MASKS["trailing"], dtype=torch.bool)
ROUTES = {
    "compile": lambda model: torch_kiln.compile(model, backend="reference"),
    "dynamo": lambda model: torch.compile(model, backend="kiln", options={"backend": "reference"}),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


def encoder(layers=2, norm_first=False, **options):
    torch.manual_seed(0)
    torch.compiler.reset()
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first)
    return randomized(nn.TransformerEncoder(layer, layers, **options))


def with_hook():
    model = encoder()
    for layer in model.layers:
        layer.register_forward_hook(lambda *_: None)
    return model


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = encoder(1)

    def forward(self, x, mask, padding):
        return self.encoder.forward(self.encoder(x, mask, padding) + 1, mask, padding.flip(0)).mean(1)


MODELS = {
    "plain": encoder,
    "final norm": lambda: encoder(norm=nn.LayerNorm(8)),
    "not nested": lambda: encoder(1, enable_nested_tensor=False),
    "norm first": lambda: encoder(1, norm_first=True),
    "unchecked": lambda: encoder(1, mask_check=False),
    "hooks": with_hook,
    "twice": Twice,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "kind", [x if x == "final norm" else pytest.param(x, marks=pytest.mark.sampled(4)) for x in MODELS]
)
@torch.no_grad()
def test_each_mask(kind, route):
    model, x = MODELS[kind](), torch.randn(2, 5, 8)
    compiled = ROUTES[route](model)
    for padding in (torch.tensor(mask, dtype=torch.bool) for mask in MASKS.values()):
        assert_matches(compiled(x, None, padding), model(x, None, padding))
    x[1, 4] = torch.nan
    assert_matches(compiled(x, None, PADDING), model(x, None, PADDING))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("masks", [(None, PADDING * -3.0), (torch.ones(5, 5).triu(1).bool(), PADDING)])
@torch.no_grad()
def test_a_float_mask_and_a_second_one(masks, route):
    model, x = encoder(1), torch.randn(2, 5, 8)
    assert_matches(ROUTES[route](model)(x, *masks), model(x, *masks))


@contextlib.contextmanager
def without_fast_paths():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.parametrize("route", ["compile", pytest.param("dynamo", marks=pytest.mark.exhaustive)])
def test_the_mode_of_each_call_decides(route):
    model, x = encoder(1), torch.randn(2, 5, 8)
    compiled = ROUTES[route](model)
    for mode in (torch.enable_grad, torch.no_grad, torch.enable_grad, without_fast_paths):
        with mode():
            expected = model(x, None, PADDING)
            assert expected[1, 4].any() == (mode is not torch.no_grad)
            assert_matches(compiled(x, None, PADDING), expected)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("source", ["plain", "weight", "argument", "inner no_grad"])
def test_grad_mode_counts_only_with_something_to_differentiate(source):
    frozen, before = encoder(1).requires_grad_(source == "inner no_grad"), nn.Linear(8, 8)
    before.requires_grad_(source == "weight")

    def model(x):
        with torch.no_grad() if source == "inner no_grad" else contextlib.nullcontext():
            return frozen(before(x), None, PADDING)

    x = torch.randn(2, 5, 8, requires_grad=source == "argument")
    assert model(x)[1, 4].any() == (source in ("weight", "argument"))
    assert_matches(ROUTES["compile"](model)(x), model(x))


def test_a_saved_encoder_of_any_length(tmp_path):
    model, sizes = encoder(1), {1: Dim("length", min=2)}
    compiled = torch_kiln.compile(
        lambda x, padding: model(x, None, padding),
        (torch.randn(2, 5, 8), PADDING),
        dynamic_shapes=[sizes] * 2,
    )
    with torch.no_grad():
        compiled.save(tmp_path / "a.kiln")
        x, padding = torch.randn(2, 7, 8), torch.arange(7) >= torch.tensor([[6], [2]])
        assert_matches(torch_kiln.load(tmp_path / "a.kiln")(x, padding), model(x, None, padding))
