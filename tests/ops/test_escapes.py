"""A tracked tensor never becomes a plain array or number by accident."""

import copy
import math
import pickle
import re
import sys

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.stats
from numpy.testing import assert_array_equal
from support import watching

import gradtape as gt

# Each gets a vector of two elements.
CONVERSIONS = {
    "asarray": np.asarray,
    "array of tensors": lambda t: np.array([t, t]),
    "array of scalars": lambda t: np.array([t[0], 1.0]),
    "array of floats": lambda t: np.array([t[0], t[1]], float),
    "float64": lambda t: np.float64(t[0]),
    "full": lambda t: np.full(2, t[0]),
    "fromiter": lambda t: np.fromiter(t, float),
    "vectorize": np.vectorize(math.sin),
    "math": lambda t: math.sin(t[0]),
    "float": lambda t: float(t[0]),
    "complex": lambda t: complex(t[0]),
    "a[i] = t": lambda t: np.zeros(2).__setitem__(0, t[0]),
    "a[:] = t": lambda t: np.zeros(2).__setitem__(slice(None), t),
    "a[mask] = t": lambda t: np.zeros(2).__setitem__(np.ones(2, bool), t),
    "a.dot": lambda t: np.ones(2).dot(t),
    "a.fill": lambda t: np.zeros(2).fill(t[0]),
    "fill_diagonal": lambda t: np.fill_diagonal(np.zeros((2, 2)), t),
    "constant": gt.constant,
    "Tensor": gt.Tensor,
    "pickle": pickle.dumps,
    "deepcopy": copy.deepcopy,
    "scipy": lambda t: scipy.stats.norm.cdf(t),
}
WRITES = {
    "+=": lambda a, t: a.__iadd__(t),
    "out=": lambda a, t: np.multiply(t, 1, out=a),
    "positional out": lambda a, t: np.multiply(t, 1, a),
    "out= of a function": lambda a, t: np.sum(t[None], axis=0, out=a),
    "ufunc.at": lambda a, t: np.add.at(a, [0, 1], t),
    "copyto": np.copyto,
    "put": lambda a, t: np.put(a, [0, 1], t),
    "putmask": lambda a, t: np.putmask(a, [True, True], t),
    "place": lambda a, t: np.place(a, [True, True], t),
    "put_along_axis": lambda a, t: np.put_along_axis(a, np.arange(2), t, 0),
}


def reason(error):
    return f"{error} {error.__cause__}"  # NumPy wraps some errors in a ValueError


@pytest.mark.parametrize("name", CONVERSIONS)
@pytest.mark.parametrize("make", [gt.constant, gt.Variable])
def test_conversions_raise_only_while_a_tape_tracks_the_tensor(name, make):
    t, convert = make([1.0, 2.0]), CONVERSIONS[name]
    with gt.GradientTape() as tape:
        tape.watch(t)
        with pytest.raises((TypeError, ValueError)) as caught:
            convert(t * 1)
        assert re.search(r"lose its gradient. .*gt\.|gt\.array", reason(caught.value))
        convert(gt.stop_gradient(t))
        with tape.stop_recording():
            convert(t)
    convert(t)


@pytest.mark.parametrize("name", WRITES)
def test_a_tracked_value_cannot_be_written_into_an_array(name):
    a = np.zeros(2)
    with watching([1.0, 2.0]) as (_, t), pytest.raises(TypeError, match=r"a = a \+ t"):
        WRITES[name](a, t)
    assert_array_equal(a, [0, 0])
    WRITES[name](a, t)
    assert_array_equal(a, [1, 2])


def test_an_outer_tape_guards_its_tensors_too():
    with watching(1.0) as (_, x), gt.GradientTape(), pytest.raises(TypeError, match="tracking"):
        float(x * 2)


def test_looking_and_leaving_on_purpose_are_allowed():
    with watching(1.5) as (tape, x):
        assert (x.numpy(), x.item(), x.tolist(), bool(x)) == (1.5, 1.5, 1.5, True)
        assert f"{x:.2f} {x}" == "1.50 Tensor(1.5, shape=(), dtype=float64)"
        y = x * x.item() if x > 0 else x
    assert tape.gradient(y, x) == 1.5


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (np.frompyfunc(math.sin, 1, 1), r"sin \(vectorized\)"),
        (lambda t: np.where([True, False], t, [None]), "np.where .* None, text"),
        (lambda t: np.sin(t, signature="d->d"), "signature="),
        (lambda t: np.stack([t, t], casting="no"), "casting="),
    ],
)
def test_what_has_no_rule_raises_by_name_or_just_runs(call, name):
    with watching([1.0, 2.0]) as (_, t), pytest.raises(TypeError, match=name):
        call(t)
    assert_array_equal(call(t), call(t.numpy()))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("make", [np.ma.array, np.matrix, scipy.sparse.csr_array])
def test_arrays_with_other_arithmetic_are_refused(make):
    other, t = make(np.eye(2)), gt.constant(np.ones((2, 2)))
    for call in (
        lambda: t * other,
        lambda: t @ other,
        lambda: gt.array([t, other]),
        lambda: gt.constant(other),
    ):
        with pytest.raises(TypeError, match="arithmetic differs"):
            call()
    with watching(np.ones((2, 2))) as (_, x), pytest.raises(TypeError):
        other * x


def test_the_dtype_keyword_of_a_ufunc_means_what_it_does_in_numpy():
    a = np.array([-1.5, 2.5])
    for call in (
        lambda x: np.add(x, 1, dtype=np.float32),
        lambda x: np.less(x, 2, dtype=bool),
        lambda x: np.isnan(x * np.nan, dtype=bool),
        lambda x: np.abs(x * 1j, dtype=float),
    ):
        assert_array_equal(np.asarray(call(gt.constant(a))), call(a), strict=True)
    with pytest.raises(TypeError):
        np.add(gt.constant(a), 1, dtype=int)


@pytest.mark.parametrize(
    "call, advice",
    [
        (lambda t: np.random.default_rng(0).normal(t, 1), "Write gt.random.normal"),
        (lambda t: scipy.linalg.cholesky(np.diag(t)), "upper=not lower"),
        (lambda t: np.polynomial.polynomial.polyval(2.0, t), r"np\.polynomial.*Write it with np"),
        # Python 3.15 puts a message of its own in place of ours.
        (lambda t: "%.2f" % t[0], r"\{t:\.3f\}" if sys.version_info < (3, 15) else "real number"),  # noqa: UP031
    ],
)
def test_the_advice_suits_the_call(call, advice):
    with watching([1.0, 2.0]) as (_, t), pytest.raises(TypeError, match=advice):
        call(t)
