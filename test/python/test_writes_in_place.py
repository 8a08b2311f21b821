"""Writes to a part of a tensor, which the CPU makes in that tensor's own memory."""

import copy

import pytest
import torch
from torch.export import Dim

import torch_kiln


def _read(cache, table, index):
    """Its check of the index can fail only after the cache has been written."""
    return table[index + (cache.sum() > 1e9)] + cache.sum()


def _rows(cache, rows, x, table, index):
    cache.index_copy_(2, rows, x * 2)
    return _read(cache, table, index)


def _series(cache, rows, x, table, index):
    before = cache.mean()
    cache[:, :, rows] = x
    between = cache.amax()
    cache[:, :, rows.flip(0) // 2] = x + between
    cache[:, 1] = before
    return _read(cache, table, index)


def _slice(cache, rows, x, table, index):
    cache[:, :, 3:9:2] = x
    return _read(cache, table, index)


def _from_itself(cache, rows, x, table, index):
    cache[:, :, rows] = cache[:, :, 4:7] + 1
    return _read(cache, table, index)


def _old_value_read_later(cache, rows, x, table, index):
    old = cache.clone()
    cache[:, :, rows] = x
    cache[:, :, :1] = 5
    return _read(cache, table, index) + (old * cache).sum()


def _size_from_data(cache, rows, x, table, index):
    cache[:, :, rows] = x
    return _read(cache, table, index) + cache[cache > 1].sum()


def _arguments(batch=2):
    rows = torch.tensor([5, 4, 11])
    return [
        torch.randn(batch, 3, 16, 8),
        rows,
        torch.randn(batch, 3, 3, 8),
        torch.randn(5),
        torch.tensor([1]),
    ]


def _check(compiled, model, arguments):
    expected = copy.deepcopy(arguments)
    torch.testing.assert_close(compiled(*arguments), model(*expected), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(arguments, expected)

    before = arguments[0].clone()
    arguments[2] += 1
    arguments[4] += 9
    with pytest.raises(torch_kiln.ExecutionError, match="index out of range"):
        compiled(*arguments)
    assert torch.equal(arguments[0], before)


@pytest.mark.parametrize("model", [_rows, _series, _slice])
@pytest.mark.parametrize("batch", [None, Dim("batch")], ids=["fixed", "dynamic"])
def test_the_code_overwrites_and_a_failed_call_changes_nothing(model, batch):
    sizes = ({0: batch}, None, {0: batch}, None, None)
    compiled = torch_kiln.compile(model, _arguments(), dynamic_shapes=sizes)
    assert compiled._main_program().code.overwriting == {1}
    _check(compiled, model, _arguments(3 if batch else 2))


@pytest.mark.parametrize("model", [_from_itself, _old_value_read_later, _size_from_data])
def test_writes_that_may_need_a_copy(model):
    _check(torch_kiln.compile(model, _arguments()), model, _arguments())


def test_a_cache_that_is_not_contiguous():
    arguments = _arguments()
    arguments[0] = torch.randn(2, 3, 8, 16).mT
    _check(torch_kiln.compile(_rows), _rows, arguments)


def test_a_loaded_model(tmp_path):
    torch_kiln.compile(_series, _arguments()).save(tmp_path / "model.kiln")
    _check(torch_kiln.load(tmp_path / "model.kiln"), _series, _arguments())
