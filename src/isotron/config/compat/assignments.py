"""Evaluates a Python file of plain assignments without running it."""

import ast
import operator
import re
import time
from collections.abc import Callable
from typing import Any

from isotron.errors import InputError

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
}
_CALLS: dict[str, Callable[..., Any]] = {
    "str": str,
    "int": int,
    "float": float,
    "min": min,
    "max": max,
    "round": round,
    "time.time": time.time,
}
_LARGEST = 2**63


def assignments(text: str, origin: str, known: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Return the values that the text assigns, and the names that it reads. `known` predefines names."""
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{origin}, line {getattr(error, 'lineno', None) or 1}: not valid Python.") from None
    found, read = dict[str, Any](), set[str]()

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name) if name in found or name in known:
                read.add(name)
                return found.get(name, known.get(name))
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](value(operand))
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return _combined(sign, value(left), value(right))
            case ast.JoinedStr(parts):
                return "".join(map(value, parts))
            case ast.FormattedValue(inner, conversion, spec):
                if re.search(r"\d{4}", layout := value(spec) if spec else ""):
                    raise ValueError("the value is too large")
                return format(
                    {ord("r"): repr, ord("s"): str}.get(conversion, lambda same: same)(value(inner)), layout
                )
            case ast.Call(function, arguments, []) if ast.unparse(function) in _CALLS:
                return _CALLS[ast.unparse(function)](*map(value, arguments))
        raise ValueError(f"{ast.unparse(node)[:60]} is not a plain value, and the file is never run")

    for statement in statements:
        try:
            match statement:
                case ast.Import() | ast.ImportFrom() | ast.Pass() | ast.Expr(ast.Constant()):
                    pass
                case ast.Assign(targets, right) if all(isinstance(target, ast.Name) for target in targets):
                    found |= dict.fromkeys(map(ast.unparse, targets), value(right))
                case ast.AnnAssign(ast.Name(name), _, ast.expr() as right):
                    found[name] = value(right)
                case ast.AugAssign(ast.Name(name), sign, right):
                    found[name] = value(ast.BinOp(ast.Name(name, ast.Load()), sign, right))
                case _:
                    raise ValueError("only plain assignments are read, and the file is never run")
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise InputError(f"{origin}, line {statement.lineno}: {error}.") from None
    return found, read


def _combined(sign: ast.operator, left: Any, right: Any) -> Any:
    """Apply a binary operator, and refuse a result that could grow without bound."""
    numbers = all(isinstance(side, int | float) for side in (left, right))
    if not (numbers or isinstance(sign, ast.Add)) or (isinstance(sign, ast.Pow) and abs(right) > 64):
        raise ValueError("only arithmetic on numbers, and joining texts, is read")
    result = _OPERATORS[type(sign)](left, right)
    if (abs(result) > _LARGEST) if numbers else (len(result) > 4096):
        raise ValueError("the value is too large")
    return result
