"""Evaluates sizes and guards, which are Python expressions, without running them as Python."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import KilnError

_LARGEST_EXPONENT = 1024


def _power(base: Any, exponent: Any) -> Any:
    return base**exponent if abs(exponent) <= _LARGEST_EXPONENT else math.pow(base, exponent)


_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: _power},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne},
    ast.USub: operator.neg,
    ast.Not: operator.not_,
}
_MATH = "floor ceil trunc sqrt log log2 exp sin cos tan sinh cosh tanh asin acos atan".split()
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (abs, float, int, max, min, round)},
    **{f"math.{name}": getattr(math, name) for name in _MATH},
    "torch.sym_float": float,
}


@functools.lru_cache(4096)
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def _value(node: ast.expr, symbols: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            return symbols[name]
        case ast.Attribute(ast.Name("math"), "inf"):
            return math.inf
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand, symbols))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](_value(left, symbols), _value(right, symbols))
        case ast.BoolOp(op, operands):
            return (all if isinstance(op, ast.And) else any)(_value(x, symbols) for x in operands)
        case ast.IfExp(test, then, otherwise):
            return _value(then if _value(test, symbols) else otherwise, symbols)
        case ast.Call(function, arguments, []):
            return _FUNCTIONS[ast.unparse(function)](*(_value(x, symbols) for x in arguments))
    raise KeyError(ast.unparse(node))


def evaluate(formula: int | str, symbols: Mapping[str, int]) -> Any:
    if isinstance(formula, int):
        return formula
    try:
        return _value(_parsed(formula), symbols)
    except (ArithmeticError, KeyError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise KilnError(f"cannot evaluate the size formula {formula!r}: {error!r}") from None


def evaluate_size(formula: int | str, symbols: Mapping[str, int]) -> int:
    size = evaluate(formula, symbols)
    if type(size) is not int or size < 0:
        raise KilnError(f"the size formula {formula!r} gives {size!r}")
    return size
