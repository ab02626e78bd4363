"""Placing a graph's nodes on a grid, from left to right.

Each node is a card. A value that is used further on travels there along a straight lane, which
starts at its card and crosses no other, so a weight that is read 100 times draws one line.
"""

import itertools
from collections.abc import Sequence

CARD = 5  # rows that a card takes up; a lane takes one


def layout(parents: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """The column and the centre row of each node. A node's parents all come before it."""
    children: list[list[int]] = [[] for _ in parents]
    depths: list[int] = []
    for node, own in enumerate(parents):
        depths.append(1 + max((depths[parent] for parent in own), default=-1))
        for parent in own:
            children[parent].append(node)
    # As late as possible, so that a weight appears beside the layer that uses it.
    columns = list(depths)
    for node in reversed(range(len(parents))):
        if children[node]:
            columns[node] = min(columns[child] for child in children[node]) - 1

    middle = 2 * CARD * (len(parents) + 1)  # far enough from row 0 for any graph
    taken = [0] * (max(columns, default=0) + 1)  # for each column, one bit for each row
    rows: dict[int, int] = {}
    # From the results backwards, with the longest chains first so that they stay straight.
    for node in sorted(
        range(len(parents)), key=lambda n: (-columns[n], -depths[n], -len(children[n]))
    ):
        if children[node]:
            child = min(children[node], key=columns.__getitem__)
            wish = rows[child] + _offset(node, parents[child], depths)
        else:
            wish = middle
        lane = range(columns[node] + 1, max((columns[each] for each in children[node]), default=0))
        rows[node] = _claim(taken, columns[node], lane, wish)
    top = min(rows.values(), default=0)
    return [(columns[node], rows[node] - top) for node in range(len(parents))]


def _offset(node: int, inputs: Sequence[int], depths: list[int]) -> int:
    """Where an op would like an input: in order from top to bottom, around the deepest."""
    inputs = list(dict.fromkeys(inputs))
    deepest = max(depths[each] for each in inputs)
    leaders = [i for i, each in enumerate(inputs) if depths[each] == deepest]
    pitch = CARD + 1 if len(leaders) > 1 else CARD  # even, so that a pair sits symmetrically
    return round(pitch * (inputs.index(node) - sum(leaders) / len(leaders)))


def _claim(taken: list[int], column: int, lane: range, wish: int) -> int:
    """Take the free row that is nearest to the wished one, for a card and its lane."""
    in_the_way = 0
    for each in lane:
        in_the_way |= taken[each]
    for distance in itertools.count():
        for row in (wish + distance, wish - distance):
            card = (2**CARD - 1) << (row - CARD // 2)
            if not (taken[column] & card or in_the_way >> row & 1):
                taken[column] |= card
                for each in lane:
                    taken[each] |= 1 << row
                return row
    raise AssertionError("the rows never run out")
