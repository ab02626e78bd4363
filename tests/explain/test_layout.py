"""The layout's promises, on random graphs."""

from hypothesis import given
from hypothesis import strategies as st
from programs import quick

from gradtape.explain.layout import CARD, layout


@st.composite
def graphs(draw):
    count = draw(st.integers(1, 30))
    return [[]] + [draw(st.lists(st.integers(0, n - 1), max_size=3)) for n in range(1, count)]


@quick(60)
@given(graphs())
def test_edges_go_right_and_nothing_runs_through_a_card(parents):
    places = layout(parents)
    cells = [(c, r + i - CARD // 2) for c, r in places for i in range(CARD)]
    lanes = set()
    for node, own in enumerate(parents):
        for parent in own:
            (start, row), (end, _) = places[parent], places[node]
            assert start < end
            lanes |= {(parent, column, row) for column in range(start + 1, end)}
    cells += [(column, row) for _, column, row in lanes]
    assert len(cells) == len(set(cells))


def test_a_long_chain_with_a_shared_weight_stays_straight_and_low():
    parents = [[], []] + [[n - 1, 0] for n in range(2, 500)]
    places = layout(parents)
    assert len({row for _, row in places[2:]}) == 1
    assert max(row for _, row in places) <= 2 * CARD
