"""The cases that TOSA cannot pass, each with the rule of the specification that prevents it."""

from torch_kiln import LoweringError

from .framework import CASES

BOTH = ("tosa", "reference_model")
# The rule, the targets on which it shows, how the case fails, and the cases.
LIMITS = [
    (
        "TOSA has no float64",
        BOTH,
        LoweringError,
        [name for name in CASES if "float64" in name] + ["var_large_mean"],
    ),
    (
        "every dimension of a TOSA tensor is at least 1",
        BOTH,
        LoweringError,
        [name for name in CASES if "empty" in name] + ["softmax_degenerate"],
    ),
    (
        "TOSA has no float64, for a float computed from dynamic sizes",
        ["tosa"],
        LoweringError,
        ["size_results"],
    ),
    ("pow may be off by several ulps", BOTH, AssertionError, ["powers_are_exact"]),
    (
        "the errors of tanh, erf and sin have an absolute bound",
        BOTH,
        AssertionError,
        ["small_activations_keep_precision"],
    ),
    (
        "the error bound of sin and cos grows with the argument",
        ["tosa"],
        AssertionError,
        ["sin", "cos", "tan"],
    ),
    ("division is by reciprocal, which may flush to zero", ["tosa"], AssertionError, ["div_edges"]),
    (
        "no rule of TOSA, but IREE skips the rounding between two casts",
        ["tosa"],
        AssertionError,
        ["bfloat16_rounds_between_ops"],
    ),
]


def limit_of(name: str, target: str) -> tuple[str, type[Exception]] | None:
    for rule, targets, error, names in LIMITS:
        if target in targets and name in names:
            return rule, error
    return None
