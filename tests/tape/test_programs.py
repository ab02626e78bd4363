"""Whole random programs, against NumPy, differences and JAX."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from programs import programs, quick
from support import NO_WARNINGS, assert_close, inner, random_like

import gradtape as gt

jax.config.update("jax_enable_x64", True)
pytestmark = NO_WARNINGS


def gradient_of(f):
    return lambda *xs: list(gt.grad(lambda xs: f(*xs))(xs))


def assert_is_gradient(f, xs, step=1e-6):
    directions = random_like(xs)
    ahead, behind = (
        f(*[x + sign * step * d for x, d in zip(xs, directions, strict=True)]) for sign in (1, -1)
    )
    slope = inner(gradient_of(f)(*xs), directions)
    assert slope == pytest.approx((ahead - behind) / (2 * step), rel=1e-6, abs=1e-7)


@quick(120)
@given(programs())
def test_values_and_two_orders_of_gradient(program):
    xs, loss = program.args, functools.partial(program.loss, np)
    for got, want in zip(program(np, *map(gt.constant, xs)), program(np, *xs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-12, atol=1e-12, strict=True)
    assert_is_gradient(loss, xs)
    weights = random_like(xs, seed=1)
    assert_is_gradient(lambda *xs: inner(weights, gradient_of(loss)(*xs)), xs)


@quick(12)
@given(programs())
def test_gradient_matches_jax(program):
    expected = jax.jit(jax.grad(lambda xs: program.loss(jax.numpy, *xs)))(program.args)
    got = gradient_of(functools.partial(program.loss, np))(*program.args)
    assert_close([got, 1.0], [list(expected), 1.0])
