"""Recurrent layers on packed sequences, whose lengths are known only when the model runs."""

import copy
from math import nan

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import torch_kiln

from ..harness.framework import quickly
from ..harness.matching import assert_matches
from .test_layer_kernels import checked

pytestmark = pytest.mark.usefixtures("seeded_without_gradients")

SHAPES = [{0: (_batch := Dim("batch")), 1: Dim("steps")}, {0: _batch}]


def batch(steps, *lengths):
    """With NaN as the padding, which must reach nothing."""
    lengths = torch.tensor(lengths)
    is_padding = torch.arange(steps) >= lengths[:, None]
    return torch.randn(len(lengths), steps, 6).masked_fill(is_padding[..., None], nan), lengths


def pack(x, lengths):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


@pytest.mark.parametrize(
    ("kind", "options", "backend", "is_dynamic"),
    [
        (nn.LSTM, {"bidirectional": True, "num_layers": 2}, "cpu", False),
        (nn.LSTM, {"bidirectional": True}, "cpu", True),
        (nn.GRU, {"bias": False, "batch_first": True}, "cpu", True),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}, "cpu", False),
        (nn.LSTM, {"proj_size": 3, "bidirectional": True}, "cpu", True),
        (nn.GRU, {"bidirectional": True}, "reference", False),
    ],
)
def test_one_program_serves_any_lengths(kind, options, backend, is_dynamic, tmp_path):
    layer = kind(6, 19, **options).eval()

    def model(x, lengths):
        outputs, last = layer(pack(x, lengths))
        return pad_packed_sequence(outputs, batch_first=True, padding_value=-2.0), last

    calls = [batch(5, 2, 5, 3), batch(5, 1, 1, 1), batch(5, 4, 2, 4)]
    calls += [batch(1, 1), batch(12, *range(1, 12), 3, 3)] if is_dynamic else []
    fast = torch_kiln.compile(model, calls[0], backend=backend, dynamic_shapes=SHAPES if is_dynamic else None)
    for args in calls:
        assert_matches(fast(*args), model(*args))
    if backend == "cpu":
        fast.save(tmp_path / "model.kiln")
        loaded = torch_kiln.load(tmp_path / "model.kiln")
        for args in calls:
            assert_matches(loaded(*args), model(*args))


def test_layers_hand_on_the_padded_tensor():
    first, second = nn.LSTM(6, 8, bidirectional=True), nn.GRU(16, 5)

    def model(x, lengths, hidden):
        between, last = first(pack(x, lengths), (hidden, -hidden))
        return pad_packed_sequence(second(between)[0], total_length=x.size(1)), last

    calls = [(*args, torch.randn(2, 3, 8)) for args in (batch(4, 2, 4, 3), batch(4, 2, 1, 2))]
    assert checked(model, *calls).count("recurrence") == 2
    assert "?" not in str(torch_kiln.lower(model, calls[0], output_type="linalg"))


@pytest.mark.parametrize("total_length", [None, 3])
def test_bad_lengths_raise(total_length):
    layer = nn.GRU(6, 4)

    def model(x, lengths):
        outputs, last = layer(pack_padded_sequence(x, lengths, batch_first=True))
        return pad_packed_sequence(outputs, total_length=total_length), last

    x, lengths = batch(4, 3, 2)
    fast = torch_kiln.compile(model, (x, lengths))
    causes = {(3, 0): "greater than 0", (-1, -9): "greater than 0", (1, 2): "sorted", (2**40, 1): "exceeds"}
    for bad, cause in (causes | ({(4, 1): "total_length"} if total_length else {})).items():
        with pytest.raises(torch_kiln.ExecutionError, match=cause):
            fast(x, torch.tensor(bad))
    assert_matches(fast(x, lengths), model(x, lengths))


def test_the_packed_tensors_can_be_read_changed_and_returned():
    embedding, layer = nn.Embedding(9, 6), nn.LSTM(6, 4, bidirectional=True)

    def model(tokens, lengths):
        tokens = pack(tokens, lengths)
        outputs, _ = layer(tokens._replace(data=embedding(tokens.data)))
        outputs.data.data.mul_(2)
        return outputs, pad_packed_sequence(outputs), pad_packed_sequence(tokens, padding_value=7.0)

    checked(model, *[(torch.randint(9, (3, 5)), torch.tensor(x)) for x in ([2, 5, 3], [2, 1, 3])])


def test_a_write_to_the_input_does_not_reach_what_was_packed():
    def model(x, lengths):
        sequences = pack_padded_sequence(x := x + 1, lengths := lengths + 0, batch_first=True)
        x.zero_(), lengths.fill_(1), pad_packed_sequence(sequences)[1].fill_(1)
        return pad_packed_sequence(sequences, total_length=6)

    checked(model, batch(4, 3, 2))


@pytest.mark.parametrize("enforce_sorted", [False, True])
def test_a_packed_sequence_as_an_argument(enforce_sorted):
    layer = nn.LSTM(6, 4, bidirectional=True)

    def model(sequences):
        outputs, last = layer(sequences)
        return outputs, pad_packed_sequence(outputs), last

    sizes = [(4, 2, 1), (4, 1, 1, 1)] if enforce_sorted else [(2, 4, 1), (2, 1, 4)]
    calls = [(pack_sequence([torch.randn(n, 6) for n in x], enforce_sorted),) for x in sizes]
    checked(model, *calls)


def test_a_list_of_sequences():
    layer = nn.RNN(6, 4)
    args = torch.randn(2, 6), torch.randn(3, 6)
    model = lambda *x: layer(pack_sequence(x, enforce_sorted=False))[1]  # noqa: E731
    assert_matches(quickly(model, args)(*args), model(*args))


def test_lengths_as_a_list():
    layer = nn.RNN(6, 4)

    def model(x, lengths):
        return layer(pack(x, lengths.tolist()))[1]

    fast, args = quickly(model, batch(3, 1, 3)), batch(3, 2, 1)
    assert_matches(fast(*args), model(*args))


def test_scripted_code_is_refused():
    def model(x, lengths):
        return pack_padded_sequence(x, lengths, batch_first=True).data

    with pytest.raises(torch_kiln.CaptureError, match="scripted code cannot use packed sequences"):
        quickly(torch.jit.script(model), batch(3, 3, 1))


def test_training():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.LSTM(6, 3, bidirectional=True)

        def forward(self, x, lengths):
            outputs, (_, memory) = self.layer(pack(x, lengths))
            return pad_packed_sequence(outputs, total_length=3)[0].square().sum() + memory.sum()

    eager, args = Classifier(), batch(3, 1, 3, 2)
    model = copy.deepcopy(eager)
    with torch.enable_grad():
        step = torch_kiln.compile_step(model, torch.optim.SGD(model.parameters(), 0.1))
        step(*args)
        eager(*args).backward()
    torch.optim.SGD(eager.parameters(), 0.1).step()
    assert_matches(list(model.parameters()), list(eager.parameters()))
