"""The fast routes for large indexes agree with NumPy's own indexing and `np.add.at`."""

import numpy as np
import pytest
from support import assert_close, peak_memory

import gradtape as gt
from gradtape.ops.index import ARRAY
from gradtape.ops.index_kernels import add_at

RNG = np.random.default_rng(0)
ALL = slice(None)


def ints(length, *shape):
    return RNG.integers(-length, length, shape)


CASES = {
    "vector": ((50,), (ints(50, 900),)),
    "few-of-many": ((20000,), (ints(20000, 20, 20),)),
    "narrow-rows": ((40, 3, 2), (ints(40, 300),)),
    "wide-rows": ((30, 600), (ints(30, 2, 150),)),
    "crowded-rows": ((5, 80), (ints(4, 300),)),
    "few-rows": ((2000, 8), (ints(2000, 300),)),
    "columns": ((150, 200), (ALL, ints(200, 7, 9))),
    "middle": ((30, 40, 25), (ALL, ints(40, 50), ALL)),
    "pairs": ((150, 200), (ints(150, 90, 1), ints(200, 70))),
    "unsigned": ((250, 200), (np.arange(250, dtype=np.uint8)[:, None], np.arange(99, dtype="i1"))),
    "last-pair": ((30, 40, 25), (..., ints(40, 60), ints(25, 60))),
    "middle-pair": ((3, 40, 25, 9), (ALL, ints(40, 60), ints(25, 1))),
    "apart": ((30, 40, 25), (ints(30, 60), ALL, ints(25, 60))),
    "apart-by-nothing": ((30, 40, 25), (ALL, ints(40, 60), ..., ints(25, 60))),
    "apart-from-integer": ((30, 40, 25), (-2, slice(30, 2, -3), ints(25, 60))),
    "with-flag": ((150, 200), (ALL, True, ints(200, 50))),
    "with-slice": ((150, 200), (slice(3, 90), ints(200, 50))),
    "with-new-axis": ((150, 200), (None, ints(150, 50))),
    "box": ((30, 40, 25), (slice(1, -2), slice(None, -1))),
    "flip": ((150, 200), (ALL, slice(None, None, -1))),
}


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex64", "float16"])
@pytest.mark.parametrize(("shape", "index"), CASES.values(), ids=CASES)
def test_reading_and_its_gradient(shape, index, dtype):
    x = np.random.default_rng(1).normal(size=shape).astype(dtype)
    seed = x[index] * (1j if dtype == "complex64" else 1)
    want = np.zeros(shape, complex)
    np.add.at(want, index, seed)
    for _ in range(3):  # later rounds get used buffers, which are not blank
        t = gt.Variable(x)
        with gt.GradientTape() as tape:
            y = t[index]
        assert_close(y, x[index], rtol=0)
        assert_close(tape.gradient(y, t, seed), want, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("stray", [200, -201])
def test_an_index_out_of_bounds_never_lands_in_the_next_row(stray):
    x, columns = gt.constant(np.zeros((150, 200))), np.append(ints(200, 5000), stray)
    with pytest.raises(IndexError, match=str(stray)):
        x[np.ones_like(columns), columns]
    with pytest.raises(IndexError, match=str(stray)):
        x.at[:, columns].add(1.0)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shape", [(2,), (2, 3), (100_000,)])
def test_repeats_do_not_drift(shape, dtype):
    count, tenth = 20_000, np.array(0.1, dtype)
    gradient = gt.grad(lambda x: np.sum(x[np.zeros(count, int)] * tenth))(np.ones(shape, dtype))
    np.testing.assert_allclose(gradient[0], count * float(tenth), rtol=np.finfo(dtype).eps)


def test_vmap_with_its_own_indices_into_an_empty_array():
    assert gt.vmap(np.sort)(np.zeros((2, 0, 3))).shape == (2, 0, 3)


@pytest.mark.parametrize("wrapped", [lambda f: f, gt.function])
def test_reading_a_few_rows_of_a_view_copies_no_others(wrapped):
    values, rows = np.arange(2e6).reshape(200, -1), np.array([7, -1, 7])
    table, pick = gt.constant(values), wrapped(lambda x, i: 2 * x.T[i])
    pick(gt.constant(np.ones((2, 9))), rows)  # loading the compiler takes memory too
    assert peak_memory(lambda: [pick(table, rows) for _ in range(2)]) < table.nbytes / 2
    assert_close(pick(table, rows), 2 * values.T[rows])


def test_adding_up_many_rows_of_a_view_copies_them_once():
    copies = []

    class Watched(np.ndarray):
        def take(self, *args):
            copies.append(not self.flags.c_contiguous)
            return super().take(*args)

    total, rows = np.zeros((5, 64)), np.arange(400) % 5
    add_at(total, (ARRAY,), [rows], np.ones((64, 400)).T.view(Watched))
    assert (total == 80).all() and sum(copies) <= 1


def test_repeating_rows_add_up_from_zeros():
    rng = np.random.default_rng(0)
    rows, values = rng.integers(300, size=300), rng.normal(size=(300, 64))
    expected = np.ones(values.shape)
    np.add.at(expected, rows, values)
    found = gt.constant(np.ones(values.shape)).at[rows].add(values)
    np.testing.assert_allclose(found, expected, atol=1e-14)
