"""Which matmuls and convolutions eager on CUDA may compute in TF32, which has 10 bits of mantissa."""

import torch

aten = torch.ops.aten
_MATMULS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.matmul, aten.linear)
_CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
Tf32 = tuple[bool, bool]
"""For matmuls, and for convolutions."""


def tf32_settings() -> Tf32:
    # torch.backends takes ten times as long to say the same, and each call asks.
    precision = torch._C._get_fp32_precision_getter
    by_cudnn = torch._C._get_cudnn_enabled() and precision("cuda", "conv") == "tf32"
    return precision("cuda", "matmul") == "tf32", by_cudnn


def may_use_tf32(node: torch.fx.Node, allowed: Tf32) -> bool:
    """Not the matmuls within other ops, such as a solver's, which eager computes in other ways."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet in _MATMULS:
        return allowed[0] and not node.meta.get("kiln_is_derived")
    return allowed[1] and packet in _CONVOLUTIONS
