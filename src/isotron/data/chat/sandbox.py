"""Jinja's sandbox, with a limit on the work that one rendering may do.

Work is counted in steps, so that a template passes or fails alike on every machine. A step is one turn of a
loop, one call, or 64 characters or items that an operation makes.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from isotron.errors import InputError

BASE_STEPS = 10**6
_STEP_SIZE = 64
# These make a value that is as large as one of their arguments says.
_WIDENING = {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "round", "slice", "tojson", "zfill"}


class _Budget:
    def __init__(self, steps: int) -> None:
        self.steps = self.left = steps

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise self.exceeded()

    def exceeded(self) -> InputError:
        return InputError(
            f"tokenizer.chat_template: it works past the limit of {self.steps:,} steps on one chat. "
            "Look in it for a loop that runs too long, or a value that grows too large."
        )


_budget: ContextVar[_Budget] = ContextVar("budget")


class Sandbox(ImmutableSandboxedEnvironment):
    """The environment that transformers gives a chat template, with every loop and operation counted."""

    intercepted_binops = frozenset(("*", "**"))

    def __init__(self, filters: dict[str, Callable[..., Any]], names: dict[str, Any]) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters |= filters
        self.filters |= {name: _checked(self.filters[name]) for name in _WIDENING & self.filters.keys()}
        self.filters |= {"_counted_loop": _counted_loop, "_counted_value": _counted_value}
        self.globals |= names
        del self.globals["lipsum"]

    def compile_counted(self, source: str) -> Template:
        tree = _Counting().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        widens = getattr(function, "__name__", None) in _WIDENING
        _budget.get().spend(1 + (_widest(*args, *kwargs.values()) if widens else 0))
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):  # Arithmetic is quadratic in the digits.
            bits = (
                left.bit_length() * max(right, 0)
                if operator == "**"
                else (abs(left) | abs(right)).bit_length()
            )
            _budget.get().spend((bits // _STEP_SIZE) ** 2)
        for items, count in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(count, int):
                _budget.get().spend(len(items) * max(count, 0) // _STEP_SIZE)
        return super().call_binop(context, operator, left, right)


def render(template: Template, variables: dict[str, Any], turns: int, characters: int) -> str:
    """Render a chat of this size. At each turn, a template may look at all others and copy all the text."""
    budget = _Budget(BASE_STEPS + 16 * turns**2 + (4 + turns // 16) * characters)
    token = _budget.set(budget)
    try:
        return template.render(variables)
    except MemoryError:
        raise budget.exceeded() from None
    finally:
        _budget.reset(token)


class _Counting(NodeTransformer):
    """Rewrites a template, so that its loops and the values that it makes pass through the counters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        text = sum(len(data.data) for data in node.find_all(nodes.TemplateData))
        node.iter = _through("_counted_loop", node.iter, nodes.Const(1 + text // _STEP_SIZE))
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [
            x if isinstance(x, nodes.TemplateData) else _through("_counted_value", x) for x in node.nodes
        ]
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        self.generic_visit(node)
        if not isinstance(node.node, nodes.Name | nodes.Getattr | nodes.Getitem):  # These make nothing new.
            node.node = _through("_counted_value", node.node)
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        made = nodes.Add | nodes.Concat | nodes.Filter | nodes.Call
        node.args = [_through("_counted_value", x) if isinstance(x, made) else x for x in node.args]
        return node


def _through(name: str, value: nodes.Node, *args: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, list(args), [], None, None, lineno=value.lineno)


# Asking for the context keeps Jinja from evaluating a filter while it compiles, where nothing is counted.
@pass_context
def _counted_loop(_: Any, items: Iterable[Any], steps: int) -> Iterator[Any]:
    spend = _budget.get().spend
    for item in items:
        spend(steps)
        yield item


@pass_context
def _counted_value(_: Any, value: Any) -> Any:
    if isinstance(value, str | list | tuple) and len(value) >= _STEP_SIZE:
        _budget.get().spend(len(value) // _STEP_SIZE)
    return value


def _widest(*arguments: Any) -> int:
    return max((abs(number) for number in arguments if isinstance(number, int)), default=0) // _STEP_SIZE


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(value: Any, *args: Any, **kwargs: Any) -> Any:
        _budget.get().spend(_widest(*args, *kwargs.values()))
        return function(value, *args, **kwargs)

    return checked
