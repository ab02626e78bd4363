"""`einsum` against NumPy's, on random subscripts both good and bad."""

import numpy as np
import pytest
from support import assert_close

import gradtape as gt
from gradtape.ops import einsum


def random_call(rng):
    """Subscripts and operands with repeats, ellipses, empty axes, and now and then a mistake."""
    lengths = dict(zip("abcdZ", rng.choice([0, 1, 2, 3], 5, p=[0.03, 0.17, 0.4, 0.4]), strict=True))
    terms, arrays = [], []
    for _ in range(rng.integers(1, 5)):
        labels = list(rng.choice(list(lengths), rng.integers(0, 4)))
        own = {label: 1 if rng.random() < 0.15 else lengths[label] for label in lengths}
        shape = [own[label] + (rng.random() < 0.02) for label in labels]
        if rng.random() < 0.3:
            at = rng.integers(len(labels) + 1)
            labels.insert(at, "...")
            shape[at:at] = [rng.choice([1, n]) for n in (3, 2)[rng.integers(3) :]]
        terms.append("".join(labels))
        arrays.append(rng.normal(size=shape))
    subscripts = ",".join(terms)
    if rng.random() < 0.7:
        output = [x for x in [*lengths, "..."] if x in subscripts and rng.random() < 0.7]
        subscripts += "->" + "".join(rng.permutation(output))
    if rng.random() < 0.1:
        at = rng.integers(len(subscripts) + 1)
        subscripts = subscripts[:at] + rng.choice(list("a.,>1q")) + subscripts[at:]
    return subscripts, arrays


def test_random_subscripts_match_numpy():
    rng, valid = np.random.default_rng(0), 0
    for _ in range(1500):
        subscripts, arrays = random_call(rng)
        try:
            expected = np.einsum(subscripts, *arrays)
        except ValueError:
            with pytest.raises(ValueError, match="einsum got"):
                gt.einsum(subscripts, *arrays)
            continue
        valid += 1
        value, gradients = gt.value_and_grad(lambda xs, s=subscripts: np.einsum(s, *xs).sum())(
            arrays
        )
        assert_close(gt.einsum(subscripts, *arrays), expected)
        # The sum is linear in each operand, so a gradient gives its value at any other.
        for i, gradient in enumerate(gradients):
            other = rng.normal(size=gradient.shape)
            changed = np.einsum(subscripts, *arrays[:i], other, *arrays[i + 1 :]).sum()
            assert np.sum(gradient * other) == pytest.approx(changed, abs=1e-10), subscripts
        assert value == pytest.approx(expected.sum(), abs=1e-10)
    assert 1000 < valid < 1400


def test_sublists():
    a, b = np.arange(24.0).reshape(2, 3, 4), np.arange(12.0).reshape(4, 3)
    for rest in ([[..., 30], b, [30, 1]], [[0, 1, 2], b, [2, 1], [1, 0]], [[27, 1, 26]]):
        assert_close(np.einsum(gt.constant(a), *rest), np.einsum(a, *rest))
    with pytest.raises(ValueError, match="from 0 to 51"):
        gt.einsum(a, [0, 1, 52])


@pytest.mark.parametrize("dtypes", ["??", "bb", "bf", "ee", "fD"])
@pytest.mark.parametrize("subscripts", ["ij,jk", "ij,ij->i", "ii,jk->k"])
def test_dtypes(subscripts, dtypes):
    arrays = [np.arange(9).reshape(3, 3).astype(dtype) for dtype in dtypes]
    got, expected = gt.einsum(subscripts, *arrays), np.einsum(subscripts, *arrays)
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("count", [3, 8])
def test_a_chain_is_contracted_from_its_narrow_end(count):
    subscripts = ",".join("abcdefghi"[i : i + 2] for i in range(count))[:-1]
    plan = einsum._plan(subscripts, ((50, 50),) * (count - 1) + ((50,),))
    assert [step.shape for step in plan.contractions] == [(50,)] * (count - 1)
