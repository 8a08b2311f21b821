"""The cases that a target cannot pass, each with the reason."""

from collections.abc import Collection

from torch_kiln import LoweringError

TOSA_ON_IREE = ("tosa", "tosa_vulkan", "tosa_cuda")
TOSA = (*TOSA_ON_IREE, "reference_model", "tosa_ptx")
STATIC_SIZES = (*TOSA, "stablehlo")
"""The targets in which no size depends on data."""
Limit = tuple[str, type[Exception]]

_LIMITS: dict[tuple[str, str], Limit] = {}
# For all cases with this word in their name.
_TOSA_LACKS = {
    "float64": ("TOSA has no float64", TOSA),
    "empty": ("every dimension of a TOSA tensor is at least 1", ["reference_model"]),
}


def limit(reason: str, targets: Collection[str], error: type[Exception], *names: str) -> None:
    """The cases fail with `error` on the targets. They fail the suite once they pass."""
    _LIMITS.update({(name, target): (reason, error) for name in names for target in targets})


def limit_of(name: str, target: str) -> Limit | None:
    for word, (reason, targets) in _TOSA_LACKS.items():
        if target in targets and word in name:
            return reason, LoweringError
    return _LIMITS.get((name, target))


limit(*_TOSA_LACKS["float64"], LoweringError, "var_large_mean")
limit(*_TOSA_LACKS["empty"], LoweringError, "softmax_degenerate")
limit(
    "TOSA has no float64, for a float computed from dynamic sizes",
    (*TOSA_ON_IREE, "tosa_ptx"),
    LoweringError,
    "size_results",
)
for reason, targets, *names in [
    ("TOSA's pow may be off by several ulps", ["reference_model"], "powers_are_exact"),
    (
        "the errors of TOSA's tanh, erf and sin have an absolute bound",
        ["reference_model"],
        "small_activations_keep_precision",
    ),
    ("without float64, powers have the device's own precision", ["vulkan_baseline"], "powers_are_exact"),
    (
        "the largest value lies on a tie between two levels, and TOSA divides by a reciprocal",
        TOSA,
        "quantize_symmetric",
    ),
]:
    limit(reason, targets, AssertionError, *names)
