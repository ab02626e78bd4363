"""A tape's graph as text for other tools: Graphviz and Mermaid."""

from typing import NamedTuple

from gradtape.explain.records import Listing, Value
from gradtape.ops.tensor import NO_ID


class _Graph(NamedTuple):
    leaves: dict[str, list[str]]  # the lines of each node's label, by key
    ops: dict[str, list[str]]
    edges: list[tuple[str, str]]


def _graph_of(listing: Listing) -> _Graph:
    keys: dict[str, str] = {}  # by the value's name, which is unique
    graph = _Graph({}, {}, [])

    def add_leaf(x: Value) -> None:
        keys[x.name] = f"leaf{len(graph.leaves)}"
        graph.leaves[keys[x.name]] = [x.name, x.describe()]

    for x in listing.watched:
        add_leaf(x)
    for record in listing.records:
        key = f"op{record.number}"
        for x in record.inputs:
            if x.id == NO_ID and not x.is_literal and x.name not in keys:
                add_leaf(x)
            if not x.is_literal:
                graph.edges.append((keys[x.name], key))
        graph.ops[key] = [record.equation, *[x.describe() for x in record.outputs]]
        keys.update({x.name: key for x in record.outputs})
    return graph


def to_dot(listing: Listing) -> str:
    """The graph in Graphviz's DOT language."""
    graph = _graph_of(listing)
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": " "})
    lines = ["digraph tape {", "  rankdir=LR;"]
    for nodes, shape in (graph.leaves, "ellipse"), (graph.ops, "box"):
        for key, label in nodes.items():
            escaped = "\\n".join(line.translate(escapes) for line in label)
            lines.append(f'  {key} [shape={shape}, label="{escaped}"];')
    lines += [f"  {start} -> {end};" for start, end in graph.edges]
    return "\n".join([*lines, "}"])


def to_mermaid(listing: Listing) -> str:
    """The graph as a Mermaid flowchart."""
    graph = _graph_of(listing)
    escapes = {ord(each): f"#{ord(each)};" for each in '"#&<>`\\%$*\n'}
    lines = ["flowchart LR"]
    for nodes, shape in (graph.leaves, '(["{}"])'), (graph.ops, '["{}"]'):
        for key, label in nodes.items():
            escaped = "<br>".join(line.translate(escapes) for line in label)
            lines.append(f"  {key}{shape.format(escaped)}")
    return "\n".join(lines + [f"  {start} --> {end}" for start, end in graph.edges])
