"""The kernels for recurrence, sorts, scans, scatters, concatenation, and unusual convolutions and norms."""

import re
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch_kiln

from ..harness.framework import randomized
from ..harness.kernels import checked_source
from ..harness.matching import assert_matches

pytestmark = pytest.mark.usefixtures("seeded_without_gradients")


def checked(model, *calls, **options):
    """Gives the kernels that a call runs."""
    return re.findall(r"entry_points = \[@([a-z_]+)_[\dD]", checked_source(model, *calls, **options))


@pytest.mark.parametrize(
    ("kind", "units", "batch", "options"),
    [
        (nn.LSTM, 37, 5, {"bidirectional": True, "num_layers": 2, "batch_first": True}),
        (nn.LSTM, 64, 1, {"bias": False}),
        (nn.GRU, 3, 27, {"bidirectional": True}),
        (nn.RNN, 130, 2, {"nonlinearity": "relu"}),
        (nn.RNN, 1, 3, {"bidirectional": True, "bias": False}),
    ],
)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_recurrent_layer_is_one_kernel(kind, units, batch, options, is_dynamic):
    layer = kind(6, units, **options).eval()
    states = layer.num_layers * (1 + layer.bidirectional)

    def model(x, hidden):
        hidden = hidden.permute(2, 0, 1)
        state = (hidden, -hidden) if kind is nn.LSTM else hidden
        return layer(x if layer.batch_first else x.transpose(0, 1), state)

    sizes = [(batch + 1, 9), (1, 1), (19, 40)] if is_dynamic else [(batch, 9)]
    calls = [(torch.randn(count, length, 6), torch.randn(count, units, states)) for count, length in sizes]
    shapes = [{0: (n := Dim("n")), 1: Dim("length")}, {0: n}] if is_dynamic else None
    assert checked(model, *calls, dynamic_shapes=shapes).count("recurrence") == layer.num_layers


def test_a_recurrent_layer_through_torch_compile():
    layer, x = nn.LSTM(6, 20, bidirectional=True).eval(), torch.randn(7, 2, 6)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_matches(torch.compile(layer, backend="kiln")(x), layer(x))


# The window, stride, padding and output padding of each dimension.
WINDOWS = [(2, 2, 0, 0), (4, 2, 1, 0), (3, 2, 1, 1), (1, 2, 0, 1), (2, 3, 0, 2), (7, 3, 5, 1), (3, 1, 1, 0)]


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_transposed_convolutions(backend):
    pairs = zip(WINDOWS, WINDOWS[2:] + WINDOWS[:2], strict=True)
    layers = [
        nn.ConvTranspose2d(6, (18, 4, 2)[n % 3], *zip(*pair, strict=True), groups=1 + n % 2, bias=n != 2)
        for n, pair in enumerate(pairs)
    ]
    line, volume = nn.ConvTranspose1d(6, 1, 16, 8, 4), nn.ConvTranspose3d(2, 3, (3, 2, 2), 2, (1, 0, 0))

    def model(x):
        return [layer(x) for layer in layers], line(x[:, :, 0]), volume(x.unflatten(1, (2, 3)))

    wild = torch.randn(2, 6, 5, 4)
    wild[0, 1, 2, 2] = nan
    checked(model, (torch.randn(2, 6, 5, 4),), (wild,), backend=backend)


def test_a_transposed_convolution_of_any_size_inserts_no_zeros():
    model = nn.Sequential(nn.Conv2d(2, 16, 1), nn.ConvTranspose2d(16, 16, 3, 2, 1, 1), nn.Conv2d(16, 4, 1))
    calls = [(torch.randn(n, 2, h, w),) for n, h, w in [(2, 3, 4), (1, 2, 7), (3, 6, 2)]]
    shapes = [{0: Dim("n"), 2: Dim("h"), 3: Dim("w")}]
    assert checked(model, *calls, dynamic_shapes=shapes).count("contract") == 2 + 4


@pytest.mark.parametrize("target", [None, "x86-64-v2"])
def test_convolutions_with_few_filters(target):
    planes = nn.Conv2d(16, 2, (2, 9), (2, 1), 4), nn.Conv2d(16, 1, 3, dilation=2, bias=False)
    line = nn.Conv1d(16, 1, 7, padding=3)
    wild = torch.randn(2, 16, 7, 11)
    wild[1, 3, 0, 5] = inf

    def model(x):
        return [layer(x) for layer in planes], line(x[:, :, 0])

    checked(model, (torch.randn(2, 16, 7, 11),), (wild,), target=target)


@pytest.mark.parametrize("plane", [(5, 3), (40, 33), (2100,), (3, 4, 5)])
def test_group_and_instance_norm_after_a_convolution(plane):
    rank = len(plane)
    conv = getattr(nn, f"Conv{rank}d")(2, 24, 1)
    norms = nn.GroupNorm(3, 24), nn.GroupNorm(12, 24, affine=False), getattr(nn, f"InstanceNorm{rank}d")(24)
    randomized(nn.ModuleList(norms))

    def model(x):
        return [norm(conv(x)).relu() for norm in norms]

    checked(model, (torch.randn(2, 2, *plane),))


def test_group_norm_far_from_zero_and_of_any_size():
    norm = randomized(nn.GroupNorm(2, 16))
    fast = torch_kiln.compile(norm, (torch.randn(2, 16, 4, 5),), dynamic_shapes=[{0: Dim("n"), 3: Dim("w")}])
    for x in (torch.randn(1, 16, 4, 700) + 1000, torch.randn(3, 16, 4, 1) + 1000):
        exact = F.group_norm(x.double(), 2, norm.weight.double(), norm.bias.double())
        torch.testing.assert_close(fast(x).double(), exact, rtol=0, atol=1e-3)


@pytest.mark.parametrize("shapes", [None, [{0: Dim("n"), 3: Dim("w")}]])
def test_kernels_write_into_their_concatenation(shapes):
    first, last = nn.Conv2d(3, 32, 1), nn.Conv2d(69, 9, 3, padding=1)
    branches = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 5, 1), nn.MaxPool2d(3, 1, 1)

    def model(x):
        x = first(x)
        return last(torch.cat([branch(x) for branch in branches], 1))

    calls = [(torch.randn(n, 3, 24, w),) for n, w in [(2, 24), (1, 3)][: 2 if shapes else 1]]
    assert not {"concat", "copy"} & set(checked(model, *calls, dynamic_shapes=shapes))


def test_concatenations_of_many_and_of_mixed_parts():
    conv = nn.Conv2d(3, 20, 1)

    def model(x):
        shared, sums = conv(x), [x.sin() + number for number in range(30)]
        return torch.stack(sums, 2), F.pad(torch.cat([x, shared, conv(-x), shared], 1), (1, 0, 2, 1)), shared

    checked(model, (torch.randn(2, 3, 4, 5),))


def test_a_scan_fills_its_results_in_place():
    weight = torch.randn(8, 8) / 3

    def step(state, row):
        following = (state @ weight + row).tanh()
        return following, following * 2

    def model(x):
        return torch._higher_order_ops.scan(step, torch.zeros(3, 8), x)

    kernels = checked(model, (torch.randn(20, 3, 8),))
    assert "update" in kernels and "pack" not in kernels


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_gradients_through_images_that_are_saved_with_their_channels_last(is_dynamic):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.Tanh(), nn.GroupNorm(2, 16), nn.Conv2d(16, 4, 3, 2, 1))
    fast = torch.compile(model, backend="kiln", dynamic=is_dynamic)
    for size in (9, 12)[: 1 + is_dynamic]:
        with torch.enable_grad():
            varied = [x := torch.randn(2, 3, size, 11, requires_grad=True), *model.parameters()]
            actual, expected = (torch.autograd.grad(f(x).square().mean(), varied) for f in (fast, model))
        assert_matches(actual, expected)


def test_transposes():
    def model(x):
        return x.permute(0, 2, 3, 1).contiguous(), x[:, 1:, :, ::2].permute(3, 2, 0, 1).contiguous(), x.mT + 0

    assert "transpose" in checked(model, (torch.randn(2, 37, 17, 40),))


def test_any_of_many_checks_can_fail():
    tables = [torch.randn(3 + number, 2) for number in range(60)]
    fast = torch_kiln.compile(
        lambda x: [F.embedding(x, table) for table in tables[::-1]], (torch.tensor([2]),)
    )
    assert_matches(fast(torch.tensor([1])), [table[[1]] for table in tables[::-1]])
    for index in (3, 30, 62):
        with pytest.raises(torch_kiln.ExecutionError, match="out of range"):
            fast(torch.tensor([index]))


def test_a_scatter_gathers_its_rows_itself():
    def model(x, edges):
        index = edges[1, :, None].expand(-1, x.size(1))
        return x.scatter_add(0, index, x[edges[0]] * 2)

    # Enough for two threads.
    kernels = checked(model, (torch.randint(-9, 9, (50, 77)).float(), torch.randint(50, (2, 3000))))
    assert kernels.count("update") == 1 and kernels.count("map") <= 1


def test_scatters_and_sums_of_rows():
    bag = nn.EmbeddingBag(9, 20, mode="mean")

    def model(x, index):
        rows = index[:, :, None].expand(-1, -1, 19)
        largest = x.scatter_reduce(1, rows, x.flip(0)[:, :4], "amax")
        return largest, x.scatter(0, rows[:1] % 3, x[1:]), bag(index), x[0][index].sum(1)

    checked(model, (torch.randn(3, 9, 20), torch.randint(9, (3, 4))))


def awkward(dtype, *shape):
    """With many ties, and the values at the edges."""
    if not dtype.is_floating_point:
        limits = [0, 1] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1, 99]
        return torch.tensor(limits, dtype=dtype)[torch.randint(len(limits), shape)]
    edges = torch.tensor([nan, -nan, inf, -inf, 0.0, -0.0, 1e-40, -1.0])
    return torch.where(torch.rand(shape) < 0.3, edges[torch.randint(8, shape)], torch.randn(shape)).to(dtype)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
)
def test_sorts_and_top_k(dtype):
    def model(x):
        up, down = x.sort(stable=True, dim=0), x.sort(stable=True, descending=True)
        return *up, *down, x.topk(3)[0], x.topk(66, largest=False)[0], x.topk(40, 0)[0]

    if dtype == torch.bool:
        model = lambda x: x.sort(stable=True)  # noqa: E731
    assert "sort" in checked(model, (awkward(dtype, 40, 300),), (torch.ones(40, 300, dtype=dtype),))


def test_sorts_and_scans_of_any_length():
    def model(x):
        return x.sort(stable=True), x.cumsum(1), (x / 9 + 1).cumprod(0), x.int().cumsum(0), (x > 0).cumsum(1)

    calls = [(torch.randn(shape),) for shape in [(3, 70), (1, 1), (2, 0), (0, 5), (70, 1000)]]
    assert {"sort", "scan"} <= set(checked(model, *calls, dynamic_shapes=[{0: Dim("n"), 1: Dim("m")}]))


def test_top_k_gives_places_and_checks_its_length():
    fast = torch_kiln.compile(lambda x: x.topk(5), (torch.randn(2, 9),), dynamic_shapes=[{1: Dim("n")}])
    for x in (torch.randn(2, 5), torch.arange(2000.0).view(2, -1)):
        assert_matches(fast(x), x.topk(5))
    with pytest.raises(torch_kiln.KilnError):
        fast(torch.randn(2, 4))


def test_narrow_groups_share_their_work_items():
    layer = nn.Conv2d(40, 40, 3, padding=1, groups=10)
    calls = [(torch.randn(batch, 40, 13, 11),) for batch in (2, 3)]
    checked(layer, calls[0])
    checked(layer, *calls, dynamic_shapes=({0: Dim("n")},))


def test_borders_of_any_size_share_a_kernel():
    layers = [nn.Conv2d(16, 16, 3, stride=2, padding=(1 + n, 2)) for n in range(4)]
    model, x = nn.Sequential(*layers), torch.randn(2, 16, 40, 31)
    source = checked_source(model, (x,))
    assert source.count("entry_points = [@border_") == 3
    assert len(set(re.findall(r"@border_\d+", source))) < 3


def test_a_formula_of_positions_keeps_the_channels_last_at_batch_1():
    first, second = nn.Conv2d(16, 32, 1), nn.Conv2d(32, 16, 3)
    pool = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
    model, x = nn.Sequential(first, pool, nn.GroupNorm(4, 32), second), torch.randn(1, 16, 9, 12)
    source = checked_source(model, (x,))
    assert "1x9x12x32xf32" in source and "1x32x9x12xf32" not in source
