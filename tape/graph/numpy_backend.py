"""The back end that needs only NumPy: write the graph out as straight-line Python."""

import collections
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.graph.graph import Graph, Node, Value, expect
from gradtape.ops.buffers import LARGE
from gradtape.ops.op import Op

_SYMBOLS = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/"}
_OPERATORS = {*_SYMBOLS, operator.neg}  # which stand for ufuncs
_TINY = 256  # bytes; a smaller array is not worth a line that releases it
_PLAIN_TEXT = re.compile(r"([-\d ,()]|True|False|None|slice|Ellipsis)*")


class Writer:
    """Writes one line for each node. All names are made here, so no user's text becomes code."""

    def __init__(self, graph: Graph) -> None:
        self.namespace: dict[str, Any] = {"np": np, "expect": expect}
        self.names: dict[Value, str] = {value: f"x{i}" for i, value in enumerate(graph.inputs)}
        self._globals: dict[int, str] = {}
        # The memory plan: the last reader of an array releases it, or overwrites a large one.
        self._last_reader: dict[Value, Node | None] = {
            x: node for node in graph.nodes for x in node.inputs
        }
        self._last_reader.update(dict.fromkeys(graph.results))
        self._maybe_viewed = {
            x for node in graph.nodes if not _makes_new_array(node) for x in node.inputs
        }
        uses = collections.Counter(graph.outputs)
        self.unshared = {  # the outputs that are new arrays, of which there is no other view
            i
            for i, x in enumerate(graph.outputs)
            if x.node and _makes_new_array(x.node) and x not in self._maybe_viewed and uses[x] == 1
        }

        lines = ["def replay(inputs):"]
        if graph.inputs:
            lines.append(f"    [{', '.join(self.names.values())}] = inputs")
        for node in graph.nodes:
            lines += [f"    {line}" for line in self._lines(node)]
        lines.append(f"    return [{', '.join(map(self._name, graph.results))}]")
        self.source = "\n".join(lines) + "\n"

    def function(self) -> Callable[[Sequence[Any]], list[Any]]:
        """The source, compiled."""
        exec(compile(self.source, "<gradtape replay>", "exec"), self.namespace)
        return self.namespace.pop("replay")  # type: ignore[no-any-return]

    def _lines(self, node: Node) -> list[str]:
        call = self._call(node)
        first = len(self.names)
        self.names.update({value: f"v{first + i}" for i, value in enumerate(node.outputs)})
        forms = ", ".join(f"{value.dtype}{list(value.shape)}" for value in node.outputs)
        lines = [f"{', '.join(map(self._name, node.outputs))} = {call}  # {forms}"]
        if _shape_may_vary(node):
            for x in node.outputs:
                lines.append(f"{self._name(x)} = expect({self._name(x)}, {x.shape}, '{x.dtype}')")
        if done := [x for x in dict.fromkeys(node.inputs) if self._ends_at(x, node)]:
            lines.append(f"del {', '.join(map(self._name, done))}")
        return lines

    def _ends_at(self, value: Value, node: Node) -> bool:
        return bool(value.node and self._last_reader[value] is node and value.nbytes >= _TINY)

    def _call(self, node: Node) -> str:
        op, arguments = node.op, list(map(self._name, node.inputs))
        kernel, result = op.kernel, node.outputs[0]
        if op.large_kernel and takes_large_kernel(node):
            kernel = op.large_kernel
            spare = [x for x in node.inputs if self._can_overwrite(x, node)]
            if spare and _takes_out(node) and not node.attrs:
                arguments.append(f"out={self._name(spare[0])}")
        elif kernel in _SYMBOLS and not (result.dtype.kind == "c" and not result.shape):
            return f" {_SYMBOLS[kernel]} ".join(arguments)
        for name, setting in node.attrs.items():
            if not op.foreign:
                text = repr(setting)
                arguments.append(
                    f"{name}={text if _PLAIN_TEXT.fullmatch(text) else self._global(name, setting)}"
                )
        if op.foreign and node.attrs:
            arguments.append(f"**{self._global('attrs', node.attrs)}")
        call = f"{self._kernel(op, kernel)}({', '.join(arguments)})"
        # Where all inputs are numbers, a kernel may give a Python number, which is weakly typed.
        numbers = any(x.weak for x in node.inputs) and not (result.shape or result.weak)
        return f"np.asarray({call})" if numbers and len(node.outputs) == 1 else call

    def _can_overwrite(self, value: Value, node: Node) -> bool:
        result = node.outputs[0]
        return (
            self._ends_at(value, node)
            and value.nbytes >= LARGE
            and (value.shape, value.dtype) == (result.shape, result.dtype)
            and value not in self._maybe_viewed
            and value.node is not None
            and _makes_new_array(value.node)
        )

    def _kernel(self, op: Op, kernel: Any) -> str:
        if (
            isinstance(kernel, np.ufunc)
            and kernel.__name__ in np.__all__
            and kernel is vars(np)[kernel.__name__]
        ):
            return f"np.{kernel.__name__}"
        return self._global(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", op.name).lower(), kernel)

    def _name(self, value: Value) -> str:
        if value.constant is None:
            return self.names[value]
        if type(value.constant) in (int, float) and abs(value.constant) < 1e300:
            return repr(value.constant)
        return self._global("constant", value.constant)

    def _global(self, hint: str, thing: Any) -> str:
        if id(thing) not in self._globals:
            name = f"{re.sub('[^a-z_]', '', hint)}_{len(self._globals)}"
            self._globals[id(thing)], self.namespace[name] = name, thing
        return self._globals[id(thing)]


def takes_large_kernel(node: Node) -> bool:
    """Whether a node's op has a large kernel, and its inputs are large enough for that."""
    return bool(node.op.large_kernel) and any([x.nbytes >= LARGE for x in node.inputs])


def _makes_new_array(node: Node) -> bool:
    """Whether the node is a ufunc or a product, whose one result shares memory with nothing."""
    is_product = node.op.kind == "multilinear" and not node.op.foreign
    return _takes_out(node) or (is_product and all(x.size for x in node.inputs))


def _takes_out(node: Node) -> bool:
    """Whether the node is a ufunc with one result, which it can write anywhere."""
    kernel = node.op.kernel
    return len(node.outputs) == 1 and (isinstance(kernel, np.ufunc) or kernel in _OPERATORS)


def _shape_may_vary(node: Node) -> bool:
    op = node.op
    return op.foreign or (op.kind == "other" and not op.shape and not node.outputs[0].weak)
