"""Ufunc keywords, results whose dtype depends on the values, and SciPy's ufuncs."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import special

import gradtape as gt

X = np.array([0.25, -2.0, 0.0], np.float32)
MASK = np.array([True, True, False])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.multiply(x, 0.1, dtype=np.float64),
        lambda x: np.abs(x * 1j, dtype=np.float32),
        lambda x: np.less(x, 0.5, dtype=bool),
        lambda x: np.add(x, 1, dtype=int, casting="unsafe"),
        lambda x: np.exp(x, order="C", subok=False, where=True),
        lambda x: np.ldexp(x, 2, dtype=np.float64),
        lambda x: np.ones(3).clip(x, x + 1),
        lambda x: divmod(x, 0.75)[1],
        lambda x: np.real_if_close(x + 1e-9j),
        lambda x: np.real_if_close(x + 1e-3j),
        lambda x: np.nan_to_num(np.where(x > 0, np.inf, np.where(x < 0, -np.inf, x)), neginf=-7),
        lambda x: np.angle(x),
        lambda x: np.emath.sqrt(x),
        lambda x: np.emath.log(x + 3),
        lambda x: np.emath.arcsin(x),
        lambda x: np.emath.logn(np.float32(2), x + 1),
        lambda x: np.emath.power(x, 0.5),
    ],
)
def test_tracked_tensors_give_what_arrays_give(call):
    with gt.GradientTape():
        got = call(gt.Variable(X)).numpy()
    np.testing.assert_allclose(got, call(X), rtol=1e-6, strict=True)


@pytest.mark.filterwarnings("error")
def test_where_discards_elements():
    value, gradient = gt.value_and_grad(lambda x: np.divide(1, x, out=None, where=MASK).sum())(X)
    assert (value, gradient.tolist()) == (3.5, [-16, -0.25, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: np.add(x, 1, dtype=int), "same_kind"),
        (lambda x: np.add(x, 1, signature="ff->f"), "signature="),
        (lambda x: np.sin(x, out=np.zeros_like(x), where=MASK), r"np.where\(mask"),
        (lambda x: np.nan_to_num(x, copy=False), "copy=False"),
    ],
)
def test_keywords_without_a_rule_raise(call, message):
    with gt.GradientTape(), pytest.raises(TypeError, match=message):
        call(gt.Variable(X))


def test_a_parameter_without_a_derivative_raises():
    with pytest.raises(LookupError, match=r"special\.jv has no derivative for its input 0"):
        gt.grad(lambda order: special.jv(order, 1.0))(0.5)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"axis": (0, 1), "keepdims": True},
        {"axis": 0, "b": 0.5},
        {"b": [0, 1, -3], "axis": -1, "return_sign": True, "keepdims": True},
    ],
)
def test_logsumexp_takes_scipys_keywords(keywords):
    a = np.array([[900.0, 1.0, 2.0], [-np.inf, -800.0, -802.0]])
    got = gt.array(gt.special.logsumexp(a, **keywords)).numpy()
    np.testing.assert_allclose(got, special.logsumexp(a, **keywords), rtol=1e-14, strict=True)


def test_scipy_is_optional_and_imported_only_by_its_users():
    code = """if True:
        import sys
        import gradtape as gt
        assert gt.grad(gt.special.logsumexp)(1.0) == 1 and "scipy" not in sys.modules
        sys.modules["scipy"] = None
        try:
            gt.special.erf
        except ImportError as error:
            print(error)
        del sys.modules["scipy"]
        import scipy.special
        print(gt.grad(scipy.special.j1)(0.0))
    """
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split()[-2:] == ["'gradtape[scipy]'", "0.5"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_where_on_large_arrays_gives_numpys_bits(dtype):
    x = np.random.default_rng(0).choice([-0.0, np.nan, np.inf, -1.5, 2], (2, 60_000)).astype(dtype)
    for condition in (x > 0, x[:, :1] > 0, True, False):
        for y in (0, -0.0, -np.inf, x[0, ::-1], np.arange(2)[:, None]):
            for pair in ((x, y), (y, x)):
                got = gt.where(condition, *pair).numpy()
                assert got.tobytes() == np.where(condition, *pair).tobytes()


def test_a_total_of_log_probabilities_close_to_zero_keeps_its_digits():
    total = np.logaddexp.reduce(gt.constant([0, -50.0, -np.inf]))
    np.testing.assert_allclose(total, np.exp(-50), rtol=1e-14)
