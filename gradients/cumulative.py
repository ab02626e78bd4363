"""Rules for running sums and extremes, and for products. None of them divides by an element."""

from gradtape.gradients.reductions import with_axes
from gradtape.gradients.registry import builtin_rule
from gradtape.ops.cumulative import latest_marked, running_sum
from gradtape.ops.elementwise import conj, multiply, select
from gradtape.ops.indexing import Piece, index_along, scatter
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.product_slopes import (
    delayed,
    is_harmless,
    product_slopes,
    products_after,
    products_before,
    recurrence,
    running_product_slopes,
    weights_after,
)
from gradtape.ops.reductions import as_rows


@builtin_rule("CumSum", saves="none", discards=False)
def cumsum_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (running_sum(grad, axis=op.attrs["axis"], reverse=not op.attrs["reverse"]),)


@builtin_rule("CumExtreme")
def running_extreme_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    (x,), (so_far,), axis = op.inputs, op.outputs, op.attrs["axis"]
    # Each result is the latest element that equalled it, or the latest NaN.
    places = latest_marked((x == so_far) | (x != x), axis=axis)
    return (scatter([Piece(grad, *index_along(x.shape, axis, places))], x.shape),)


@builtin_rule("Prod", saves="inputs", discards=False)
def prod_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    (x,), axes = op.inputs, op.attrs["axis"]
    order = [*[i for i in range(x.ndim) if i not in axes], *axes]
    slopes = product_slopes(as_rows(x, axes)).reshape([x.shape[i] for i in order])
    slopes = slopes.transpose([order.index(i) for i in range(x.ndim)])
    return (multiply(with_axes(op, grad), conj(slopes)),)


@builtin_rule("CumProd", saves="inputs")
def cumprod_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (running_product_slopes(conj(op.inputs[0]), grad, axis=op.attrs["axis"]),)


def _tangent(x: Array, direction: Array) -> Array:
    """How the running products move: `direction` stands in for each factor in turn."""
    return recurrence(x, direction * products_before(x))


def _curvature(x: Array, after: Array, grad: Array) -> Array:
    """The gradient of `products_before(x) * after`, where `after` holds the later factors."""
    later = delayed(recurrence(x[..., ::-1], (grad * after)[..., ::-1]), 0)[..., ::-1]
    return delayed(_tangent(x, grad), 0) * after + products_before(x) * later


@builtin_rule("ProdSlopes", saves="inputs", discards=False)
def prod_slopes_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    x = conj(op.inputs[0])
    return (_curvature(x, products_after(x), grad),)


@builtin_rule("CumProdSlopes", saves="inputs", discards=False)
def cumprod_slopes_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    axis = op.attrs["axis"]
    x, weights, grad = (each.swapaxes(axis, -1) for each in (*map(conj, op.inputs), grad))
    by_x = None
    if op.needs[0]:
        harmless = is_harmless(x, weights)
        factors = select(harmless, x, 1)
        by_x = select(harmless, _curvature(factors, weights_after(factors, weights), grad), 0)
        by_x = by_x.swapaxes(axis, -1)
    return by_x, _tangent(x, grad).swapaxes(axis, -1) if op.needs[1] else None
