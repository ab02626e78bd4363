"""NumPy is the reference for each call in array_calls.txt: values, dtypes, errors and slopes."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, float_leaves, random_like

import gradtape as gt
from gradtape.ops import nest

LINES = Path(__file__).with_name("array_calls.txt").read_text().splitlines()
CALLS = [line for line in LINES if line and line[0] not in "#!"]
MISTAKES = [line[2:] for line in LINES if line.startswith("!")]
SHAPES = {"s": (), "v": (5,), "u": (5,), "m": (3, 4), "c": (2, 3, 4), "e": (0, 3)}
HOLES = np.array([[1, np.nan, 1, 1], [1, np.nan, 1, np.nan], [1, np.nan, 1, 1]])
METHODS = (
    "inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen "
    "weibull linear median_unbiased normal_unbiased lower higher midpoint nearest"
)
TOLERANCES = {"float64": 1e-12, "complex128": 1e-12, "float32": 1e-5, "float16": 1e-2}


def arguments(dtype):
    rng = np.random.default_rng(0)
    values = {name: rng.uniform(1, 4.5, shape) for name, shape in SHAPES.items()}
    if dtype == "complex128":
        values = {name: x + 1j * rng.normal(size=x.shape) for name, x in values.items()}
    return {name: np.asarray(x).astype(dtype) for name, x in values.items()}


def run(call, values):
    m = values["m"]
    holed = m * HOLES.astype(m.dtype) if m.dtype.kind in "fc" else m
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return eval(call, {"np": np, "METHODS": METHODS.split(), "h": holed, **values})


def run_tracked(call, values):
    tensors = {name: gt.constant(x) for name, x in values.items()}
    with gt.GradientTape() as tape:
        tape.watch(float_leaves(tensors))
        return run(call, tensors), tape, tensors


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", [*TOLERANCES, "int64", "int8"])
def test_values_and_dtypes(call, dtype):
    values = arguments(dtype)
    try:
        want = run(call, values)
    except (TypeError, ValueError, OverflowError):
        assert dtype != "float64"
        return  # NumPy has no form of this call in this dtype
    got = run_tracked(call, values)[0]
    assert_close(got, want, TOLERANCES.get(dtype, 1e-3 if dtype == "int8" else 1e-12))
    got, want = ([np.asarray(x).dtype for x in nest.flatten(each)] for each in (got, want))
    assert got == want


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_slopes_match_differences_of_numpy(call, dtype):
    values = arguments(dtype)
    directions = dict(zip(values, random_like(values.values(), seed=1), strict=True))

    def moved(step):
        results = run(call, {name: x + step * directions[name] for name, x in values.items()})
        return float_leaves(results)

    try:
        ahead, behind = moved(1e-6), moved(-1e-6)
    except (TypeError, ValueError):
        assert dtype != "float64"
        return  # NumPy has no complex form of this call
    # A weight of zero discards the results that are not finite.
    weights = [w * np.isfinite(x) for w, x in zip(random_like(ahead), ahead, strict=True)]
    with np.errstate(invalid="ignore"):
        changes = [np.nan_to_num(a - b) for a, b in zip(ahead, behind, strict=True)]
    want = sum(np.vdot(w, change).real for w, change in zip(weights, changes, strict=True)) / 2e-6

    results, tape, tensors = run_tracked(call, values)
    pairs = zip(float_leaves(results), weights, strict=True)
    pairs = [(x, w) for x, w in pairs if isinstance(x, gt.Tensor)]
    got = 0
    if pairs:
        targets, seeds = map(list, zip(*pairs, strict=True))
        gradients = tape.gradient(targets, tensors, seeds, "zero")
        got = sum(np.vdot(gradients[name].numpy(), directions[name]).real for name in values)
    assert got == pytest.approx(want, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("call", MISTAKES)
def test_mistakes_raise_as_in_numpy(call):
    values = arguments("float64")
    kinds = (TypeError, ValueError, IndexError, ArithmeticError, RuntimeError)
    with pytest.raises(kinds) as caught:
        run(call, values)
    kind = next(each for each in caught.type.__mro__ if each.__module__ == "builtins")
    with pytest.raises(kind):
        run_tracked(call, values)


def test_the_lowest_quantile_passes_over_a_value_of_no_weight():
    # NumPy 2.1.0 takes that value, so it cannot be the reference here.
    x = gt.constant([1.0, 2, 3])
    assert np.quantile(x, 0, method="inverted_cdf", weights=[0, 1, 1]) == 2
