"""What the values of quantised weights tell the compiler, which never sees them."""

import operator

import torch

from ...errors import CaptureError

aten = torch.ops.aten


def is_zero_point(node: torch.fx.Node, weight: torch.Tensor) -> bool:
    """Whether it is the zero point of a symmetric scheme, which then costs no work and no memory."""
    is_parameter = all(str(user.target).startswith("quantized_decomposed.") for user in node.users)
    return (is_parameter or weight.dtype == torch.int8) and not weight.any()


def lowest_nibble(weight: torch.Tensor) -> int | None:
    """-8 or 0, if the 16 values from there are all that its bytes hold. torchao keeps int4 so."""
    if weight.dtype not in (torch.int8, torch.uint8) or weight.numel() == 0:
        return None
    low, high = map(int, weight.aminmax())
    return next((first for first in (-8, 0) if first <= low and high < first + 16), None)


def has_seven_bits(weight: torch.Tensor) -> bool:
    """AVX2 adds two products of bytes in an int16, which then cannot saturate."""
    return (
        weight.dtype == torch.int8 and weight.numel() > 0 and max(map(abs, map(int, weight.aminmax()))) <= 64
    )


def _unpacked(packed: torch.Tensor) -> torch.Tensor:
    """The order of the nibbles follows the CPU's vector width, so PyTorch's own packing confirms it."""
    rows, depth = packed.size(0), 2 * packed.size(1)

    def block(data: torch.Tensor, height: int) -> torch.Tensor:
        pairs = data.view(depth, -1)
        # The rows of a whole block are in two halves, and those of a lesser one are neighbours.
        is_whole = 2 * pairs.size(1) == height
        return torch.stack([pairs & 15, pairs >> 4], 1 if is_whole else 2).flatten(1).t()

    def whole(height: int, by_halves: bool) -> torch.Tensor:
        return torch.cat([block(x, height if by_halves else 0) for x in packed.contiguous().split(height)])

    for height, by_halves in ((64, True), (32, True), (32, False)):
        if rows % 2 == 0:
            levels = whole(height, by_halves).contiguous()
            if torch.equal(aten._convert_weight_to_int4pack_for_cpu(levels.int(), 1), packed):
                return levels.to(torch.int8) - 8
    raise CaptureError("the int4 weights of _weight_int4pack_mm_for_cpu are packed in an unknown order")


def _int4_matmul(x: torch.Tensor, levels: torch.Tensor, group: int, parameters: torch.Tensor) -> torch.Tensor:
    scale, offset = parameters.float().permute(2, 1, 0).unsqueeze(-1)
    weight = levels.unflatten(1, (-1, group)) * scale + offset
    return (x.float() @ weight.flatten(1).t()).to(x.dtype)


def unpack_int4(traced: torch.fx.GraphModule) -> None:
    """Gives the matmuls of PyTorch's opaque int4 weights their plain levels."""
    matmuls = traced.graph.find_nodes(op="call_function", target=aten._weight_int4pack_mm_for_cpu.default)
    names: dict[str, str] = {}
    for node in matmuls:
        if (packed := node.args[1]).op != "get_attr":
            continue
        if packed.target not in names:
            names[packed.target] = f"_int4_levels{len(names)}"
            traced.register_buffer(
                names[packed.target], _unpacked(operator.attrgetter(packed.target)(traced))
            )
        with traced.graph.inserting_before(node):
            node.update_arg(1, traced.graph.get_attr(names[packed.target]))
        node.target = _int4_matmul
