"""Tensors and models that live on an NVIDIA GPU."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.framework import randomized
from e2e_testing.harness.gpu_copies import copied_bytes
from e2e_testing.harness.matching import assert_matches
from e2e_testing.models.trainees import WithLoss, backend_step, eager_step

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of torch with CUDA"),
]


@pytest.fixture
def moved(monkeypatch):
    return copied_bytes(monkeypatch)


def for_cuda(function, *args, **options):
    return torch_kiln.compile(function, args, backend="cuda", **options)


def randn(*shape):
    return torch.randn(shape, device="cuda")


def test_tensors_pass_in_stream_order():
    layer, x = nn.Linear(512, 512).cuda(), randn(64, 512)
    compiled = for_cuda(layer, x)
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        torch.cuda._sleep(10**8)
        assert_matches(compiled(x.normal_()), layer(x))


@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    ],
    ids=str,
)
def test_every_dtype_passes_without_a_copy(dtype, moved):
    def model(x, y):
        return x * y, x.flip(0), x[0, 0]

    x, y = torch.randint(0, 3, (2, 7, 3), device="cuda").to(dtype)
    compiled = for_cuda(model, x, y)
    moved.clear()
    assert_matches(compiled(y, x), model(y, x))
    assert not moved


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[1:], lambda x: x[:, ::2], lambda x: x[:1].expand(4, -1), lambda x: x[:0]],
    ids=["transposed", "offset", "strided", "expanded", "empty"],
)
def test_views(view):
    x = view(randn(5, 7))
    assert_matches(for_cuda(torch.sin, x)(x), x.sin())


def test_dynamic_sizes_and_sizes_that_depend_on_data():
    def model(x):
        return x.softmax(0), x[x > 0]

    compiled = for_cuda(model, randn(5), dynamic_shapes=({0: Dim("n")},))
    for x in (randn(9), randn(3000), -randn(4).abs()):
        assert_matches(compiled(x), model(x))


def test_an_argument_changes_in_place_unless_a_check_fails():
    def model(x, index):
        return x.add_(1)[index]

    x, index = randn(9), torch.tensor([8, 2], device="cuda")
    compiled, eager = for_cuda(model, x, index), x.clone()
    assert_matches(compiled(x, index), model(eager, index))
    with pytest.raises(torch_kiln.ExecutionError, match="index out of range"):
        compiled(x, index + 1)
    assert_matches(x, eager)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = nn.Buffer(torch.zeros(64, 32))

    def forward(self, key, position):
        self.keys.index_copy_(0, position, key)
        return self.keys.sum(0)


def test_state_stays_on_the_device(moved):
    model, eager = Cache().cuda(), Cache().cuda()
    compiled = for_cuda(model, randn(1, 32), torch.tensor([0], device="cuda"))
    moved.clear()
    for position in torch.tensor([[3], [63], [3]], device="cuda"):
        key = randn(1, 32)
        assert_matches((compiled(key, position), model.keys), (eager(key, position), eager.keys))
    assert not moved


def test_a_model_on_cuda_is_saved_and_loaded(tmp_path):
    model = randomized(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())).cuda()
    for_cuda(model, randn(2, 3, 9, 9)).save(tmp_path / "model.kiln")
    loaded, x = torch_kiln.load(tmp_path / "model.kiln"), randn(2, 3, 9, 9)
    expected = model(x).detach()
    assert_matches((loaded(x), loaded(x.cpu())), (expected, expected.cpu()))


def test_threads_share_a_model():
    layer, inputs = nn.Linear(64, 64).cuda().requires_grad_(False), list(randn(64, 16, 64))
    with ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(for_cuda(layer, inputs[0]), inputs)), list(map(layer, inputs)))


def test_calls_keep_no_tensors():
    compiled = for_cuda(lambda x: x.softmax(1) @ x, randn(512, 512))
    gc.collect()
    before = torch.cuda.memory_allocated()
    for _ in range(50):
        compiled(randn(512, 512))
    assert torch.cuda.memory_allocated() == before


def test_other_backends_are_refused():
    with pytest.raises(torch_kiln.ArgumentError, match="backend='cuda'"):
        torch_kiln.compile(torch.neg, (torch.ones(3),))(randn(3))


@torch.no_grad()
def test_autocast_applies_as_in_eager():
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Softmax(1), nn.Linear(16, 4)).cuda(), randn(4, 8)
    with torch.autocast("cuda"):
        assert_matches(for_cuda(model, x)(x), model(x))


def test_torch_compile_chooses_cuda(moved):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.GELU()).cuda(), randn(4, 8)
    with torch.no_grad():
        compiled = torch.compile(model, backend="kiln", options={"fallback": False})
        compiled(x)
        moved.clear()
        assert_matches(compiled(x.normal_()), model(x))
    assert not moved


@pytest.mark.parametrize(
    "make_step",
    [backend_step, lambda model, optimizer: torch_kiln.compile_step(model, optimizer, backend="cuda")],
    ids=["backend", "compile_step"],
)
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_training_follows_eager(make_step, optimizer):
    torch.compiler.reset()
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(72, 5)]
    start = WithLoss(nn.Sequential(*layers), lambda f, x, y: F.cross_entropy(f(x), y)).cuda()
    batches = [(randn(16, 3, 5, 5), torch.randint(5, (16,), device="cuda")) for _ in range(10)]

    def train(make):
        model = copy.deepcopy(start)
        step = make(model, optimizer(model.parameters(), lr=0.01))
        return [step(*batch) for batch in batches], model.state_dict()

    torch.testing.assert_close(train(make_step), train(eager_step), rtol=1e-4, atol=1e-5)
