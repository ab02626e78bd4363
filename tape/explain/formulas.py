"""A gradient rule as text: its source, and its formula with a record's names or numbers in it."""

import ast
import functools
import inspect
import linecache
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradtape.explain.records import Record
from gradtape.gradients.registry import Rule

# Some rules cover every rank, and NaN. Here is what they come to in the usual cases.
_MATMUL = {
    (1, 1): ("grad * y", "grad * x"),
    (2, 1): ("np.outer(grad, y)", "x.T @ grad"),
    (1, 2): ("y @ grad", "np.outer(x, grad)"),
    (2, 2): ("grad @ y.T", "x.T @ grad"),
}
_BEATS = {"Maximum": ">", "Minimum": "<"}
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*\b(?!=[^=])")  # neither an attribute nor a keyword


def formula(record: Record, rule: Rule, position: int) -> str | None:
    """What an input gets, as an expression in `grad`, the inputs `x`, `y`, `z` and `out`."""
    if rule.foreign or any(x.dtype.kind == "c" for x in record.inputs + record.outputs):
        return None  # for complex numbers the rule also takes conjugates
    if usual := _usual_case(record, position):
        return usual
    row = getattr(rule.backward, "formulas", None)
    if not (row and row[position]):
        return None
    settings = {name: repr(value) for name, value in record.attrs.items()}
    return filled_in(_expression(row[position]), settings)


def _usual_case(record: Record, position: int) -> str | None:
    name, first, last = record.op_name, record.inputs[0], record.inputs[-1]
    if name == "MatMul" and (pair := _MATMUL.get((len(first.shape), len(last.shape)))):
        return pair[position]
    if name == "Power" and position == 0 and last.is_literal and last.array != 0:
        return "grad * y * x ** (y - 1)"
    result = record.outputs[0].array
    if name in _BEATS and result is not None and not np.isnan(result).any():
        mine, other = ("y", "x") if position else ("x", "y")
        return f"share(grad, wins={mine} {_BEATS[name]} {other}, ties=x == y)"
    if name == "Absolute":
        return "grad * np.sign(x)"
    if name == "Transpose":
        back = tuple(np.argsort(record.attrs["axes"]).tolist())
        return "grad.T" if back == (1, 0) else f"np.transpose(grad, {back})"
    if name == "Reshape":
        return f"np.reshape(grad, {first.shape})"
    if name == "Sum":
        keeps_place = record.attrs["keepdims"] or not record.outputs[0].shape
        grad = "grad" if keeps_place else f"np.expand_dims(grad, {record.attrs['axis']})"
        return f"np.broadcast_to({grad}, {first.shape})"
    return None


def filled_in(expression: str, words: Mapping[str, str]) -> str:
    """A formula with other text in the place of its parameters."""
    return _NAME.sub(lambda match: words.get(match[0], match[0]), expression)


def parameters(expression: str) -> set[str]:
    """Which of `grad`, `x`, `y`, `z` and `out` a formula uses."""
    return {"grad", "x", "y", "z", "out"}.intersection(_NAME.findall(expression))


def rule_source(record: Record, rule: Rule) -> str:
    """The code of a rule. For a row of the table of derivatives, that is the row."""
    row = getattr(rule.backward, "formulas", None)
    if row is None:
        return _source(_own_rule(record) or rule.backward)
    named = [each for each in dict.fromkeys(row) if each and each.__name__ != "<lambda>"]
    entries = [f'"{record.op_name}"']
    entries += [
        each.__name__ if each in named else _source(each) if each else "None" for each in row
    ]
    call = f"derivative({', '.join(entries)})"
    if len(call) > 44:
        call = "derivative(\n" + "".join(f"    {entry},\n" for entry in entries) + ")"
    return "\n\n".join([*map(_source, named), call])


def _own_rule(record: Record) -> Any:
    """The `grad_fn` that a `custom_gradient` function returned, if this is its record."""
    rule = record.attrs.get("rule")
    return rule if inspect.isfunction(rule) else getattr(rule, "grad_fn", None)


def _source(function: Any) -> str:
    if node := _lambda_of(function):
        return ast.unparse(node)
    try:
        return textwrap.dedent(inspect.getsource(function)).rstrip()
    except (OSError, TypeError):  # typed at a prompt, or not a plain function
        return f"# The source of {getattr(function, '__name__', 'this rule')} is not available."


def _expression(function: Callable[..., Any]) -> str:
    if node := _lambda_of(function):
        return ast.unparse(node.body)
    arguments = [
        f"{name}={name}" if each.kind is each.KEYWORD_ONLY else name
        for name, each in inspect.signature(function).parameters.items()
    ]
    return f"{function.__name__}({', '.join(arguments)})"


def _lambda_of(function: Callable[..., Any]) -> ast.Lambda | None:
    """The syntax of a lambda. A line may hold several, so its columns tell them apart."""
    if getattr(function, "__name__", "") != "<lambda>":
        return None
    code = function.__code__
    starts = {(line, start) for line, _, start, end in code.co_positions() if start != end}
    lambdas = _lambdas_in("".join(linecache.getlines(code.co_filename)))
    for node in lambdas.get(code.co_firstlineno, ()):
        if (node.body.lineno, node.body.col_offset) in starts:
            return node
    return None


@functools.lru_cache(32)
def _lambdas_in(source: str) -> dict[int, list[ast.Lambda]]:
    """A file's lambdas, by line."""
    found: dict[int, list[ast.Lambda]] = {}
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # a notebook cell with magics, or a file edited since it ran
        return found
    for node in nodes:
        if isinstance(node, ast.Lambda):
            found.setdefault(node.lineno, []).append(node)
    return found
