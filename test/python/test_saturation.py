"""Near 1, the last bits of tanh are the whole of its gradient."""

import torch

import torch_kiln


def test_tanh_keeps_its_last_bits():
    sizes = torch.cat([torch.linspace(0, 12, 100_000)[1:], torch.logspace(-30, 38, 1000)])
    x = torch.cat([sizes, -sizes])
    exact = x.double().tanh()
    steps = (torch_kiln.compile(torch.tanh, (x,))(x) / exact - 1).abs() / 2**-24
    assert steps.max() < 3
    assert steps[x.abs() > 3].max() < 0.6
