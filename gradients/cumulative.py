"""Rules for running sums and for products. None of them divides by an element."""

from gradtape.gradients.reductions import with_axes
from gradtape.gradients.registry import builtin_rule
from gradtape.gradients.table import conj
from gradtape.ops.cumulative import (
    delayed,
    product_slopes,
    products_after,
    products_before,
    recurrence,
    running_product_slopes,
    running_sum,
    weights_after,
)
from gradtape.ops.elementwise import multiply
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.reductions import as_rows


@builtin_rule("CumSum", saves="none", discards=False)
def cumsum_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (running_sum(grad, axis=op.attrs["axis"], reverse=not op.attrs["reverse"]),)


@builtin_rule("Prod", saves="inputs", discards=False)
def prod_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    (x,), axes = op.inputs, op.attrs["axis"]
    order = [*[i for i in range(x.ndim) if i not in axes], *axes]
    slopes = product_slopes(as_rows(x, axes)).reshape([x.shape[i] for i in order])
    slopes = slopes.transpose([order.index(i) for i in range(x.ndim)])
    return (multiply(with_axes(op, grad), conj(slopes)),)


@builtin_rule("CumProd", saves="inputs", discards=False)
def cumprod_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    (x,), axis = op.inputs, op.attrs["axis"]
    slopes = running_product_slopes(conj(x).swapaxes(axis, -1), grad.swapaxes(axis, -1))
    return (slopes.swapaxes(axis, -1),)


def _second_order(x: Array, after: Array, grad: Array) -> tuple[Array, Array]:
    """The rule of `products_before(x) * after`, by `x` and by the weights that `after` sums."""
    before = products_before(x)
    # Each is a sum of products in which `grad` stands in for one of the factors.
    earlier = recurrence(x, grad * before)
    later = delayed(recurrence(x[..., ::-1], (grad * after)[..., ::-1]), 0)[..., ::-1]
    return delayed(earlier, 0) * after + before * later, earlier


@builtin_rule("ProdSlopes", saves="inputs", discards=False)
def prod_slopes_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    x = conj(op.inputs[0])
    return (_second_order(x, products_after(x), grad)[0],)


@builtin_rule("CumProdSlopes", saves="inputs", discards=False)
def cumprod_slopes_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    x, weights = map(conj, op.inputs)
    return _second_order(x, weights_after(x, weights), grad)
