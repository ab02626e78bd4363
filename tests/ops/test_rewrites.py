"""A call that would cut the gradient raises, and names the rewrite for that very call."""

import math
import re

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.special
import scipy.stats

import gradtape as gt
from gradtape.ops.escapes import REWRITES

# What the user wrote, and the rewrite that the error must name. `t` is a vector and `s` a scalar.
ESCAPES = {
    "np.array([t, t])": "gt.array([t, u])",
    "np.array([s, np.sin(s)], dtype=float)": "gt.array([t, u])",
    "np.exp(np.asarray(t))": "gt.asarray(t)",
    "np.full(3, s)": "gt.full(shape, t)",
    "np.full(3, s, dtype=float)": "gt.full(shape, t)",
    "np.full_like(a, s)": "gt.full_like(a, t)",
    "a.dot(t)": "a @ t",
    "(\n  np.ones(2)\n  .dot(np.sin(t))\n)": "a @ t",
    "np.r_[t, 1]": "gt.r_[t, u]",
    "np.c_[t, t]": "gt.c_[t, u]",
    "np.float32(s)": "t.astype(np.float32)",
    "np.mean([s, s])": "gt.mean",
    "np.sum([t, t], axis=0)": "gt.sum",
    "np.exp([s, s])": "gt.exp",
    "np.linalg.norm([s, s])": "gt.linalg.norm",
    "np.vectorize(abs)(t)": "gt.vmap",
    "a[:] = t": "gt.array(a).at[i].set(t)",
    "a[0] = s": "gt.array(a).at[i].set(t)",
    "a += t": "a = a + t",
    "float(s)": "Write just t",
    "math.sin(s)": "np.sin instead",
    "math.lgamma(s)": "gt.special.gammaln",
    "scipy.special.logsumexp(t)": "gt.special.logsumexp",
    "scipy.special.softmax(t)": "gt.special.softmax",
    "scipy.special.polygamma(1, t)": "gt.special.polygamma",
    "scipy.special.dawsn(t)": "dawsn got a tracked tensor",
    "scipy.linalg.expm(np.diag(t))": "gt.linalg.expm",
    "scipy.linalg.inv(np.diag(t))": "np.linalg.inv",
    "scipy.fft.rfft(t)": "np.fft.rfft",
    "scipy.stats.norm.logpdf(t)": "SciPy's logpdf",
}


@pytest.mark.parametrize("code", ESCAPES)
def test_error_names_the_rewrite(code):
    with gt.GradientTape(), pytest.raises((TypeError, ValueError)) as caught:
        t = gt.Variable([1.0, 2.0]) * 2
        exec(code, {"np": np, "math": math, "scipy": scipy, "t": t, "s": t[0], "a": np.ones(2)})
    # NumPy wraps the error when it is storing a single element.
    assert ESCAPES[code] in str(caught.value.__cause__ or caught.value)


def test_every_function_that_is_named_exists():
    named = set(re.findall(r"\b(?:gt|np)\.[\w.]+", " ".join(REWRITES.values())))
    assert len(named) > 20
    for name in named:
        eval(name, {"gt": gt, "np": np})
