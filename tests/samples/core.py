"""Samples of the ops that a training script needs."""

import numpy as np

import gradtape as gt
from samples.record import complex_normal, normal, sample, uniform


def by_name(name):
    return lambda np, *args: getattr(np, name)(*args)


ANYWHERE = "negative positive square exp expm1 sin cos tan sinh cosh tanh abs sign conj real imag"
for name in ANYWHERE.split():
    sample(name, by_name(name), uniform(-1.2, 1.2, 2, 3))
for name in ANYWHERE.replace(" sign", "").split():
    sample(f"{name}-complex", by_name(name), complex_normal(3))
sample("sign-complex", by_name("sign"), complex_normal(3), not_in_jax="it takes the slope as 0")
for name in ("log", "log1p", "sqrt"):
    sample(name, by_name(name), uniform(0.5, 2, 2, 3))
    sample(f"{name}-complex", by_name(name), complex_normal(3))
for name in ("floor", "ceil", "rint", "trunc"):
    sample(name, by_name(name), [-1.3, 0.2, 2.7])
for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "power"):
    sample(name, by_name(name), uniform(0.5, 2, 2, 1, 3), uniform(0.5, 2, 4, 1))
for name in ("add", "multiply", "divide", "power"):
    sample(f"{name}-complex", by_name(name), complex_normal(2, 3), complex_normal(3))
for name in ("remainder", "floor_divide"):
    sample(name, by_name(name), [3.3, -1.2, 0.4], [1.5, 0.7, -2.0])
sample("real-times-complex", lambda np, x, z: x * z, normal(3), complex_normal(3))
sample("numbers", lambda np, x: (2 - x) ** 3 / 4 + 1.5**x + x**1.5, uniform(0.5, 1.5, 3))
sample("where", lambda np, x, y: np.where(x > y, x, 2 * y), normal(2, 3), normal(3))
sample("clip", by_name("clip"), normal(3, 4), uniform(-0.6, -0.3, 4), uniform(0.3, 0.6))
sample("astype", lambda np, x: x.astype(np.result_type(x.dtype, np.complex64)) * 1j, normal(3))

for name in ("sum", "mean", "max", "min"):
    sample(name, by_name(name), normal(2, 3))
    sample(f"{name}-axes", lambda np, x, name=name: getattr(x, name)((-1, 0)), normal(2, 3, 4))
    sample(
        f"{name}-keepdims",
        lambda np, x, name=name: getattr(x, name)(1, keepdims=True),
        normal(2, 3),
    )

for left, right in [
    ((3,), (3,)),
    ((2, 3), (3,)),
    ((3,), (3, 4)),
    ((2, 3), (3, 4)),
    ((2, 2, 3), (3, 4)),
    ((2, 2, 3), (3,)),
    ((3,), (2, 3, 4)),
    ((2, 3), (2, 3, 4)),
    ((2, 1, 2, 3), (3, 3, 1)),
]:
    sample(f"matmul-{left}-{right}", by_name("matmul"), normal(*left), normal(*right))
sample("matmul-complex", by_name("matmul"), complex_normal(2, 3), complex_normal(3, 2))

sample("reshape", lambda np, x: x.reshape(3, -1), normal(2, 3, 2))
sample("reshape-fortran", lambda np, x: x.reshape(3, 2, order="F"), normal(2, 3))
sample("transpose", lambda np, x: np.transpose(x, (-1, 0, 1)), normal(2, 3, 4))
sample("moveaxis", lambda np, x: np.swapaxes(np.moveaxis(x, 0, -1), 0, 1), normal(2, 3, 4))
sample("squeeze", lambda np, x: np.expand_dims(np.squeeze(x, 1), (0, -1)), normal(2, 1, 3))
sample("broadcast_to", lambda np, x: np.broadcast_to(x, (2, 3, 4)), normal(3, 1))
sample("concatenate", lambda np, x, y: np.concatenate([x, y, x], -1), normal(2, 3), normal(2, 1))
sample("stack", lambda np, x, y: np.stack([x, y], 1), normal(2, 3), normal(2, 3))

ROWS = np.array([2, 0, 2, -1])
sample("index-basic", lambda np, x: x[1, None, ::-2] * x[..., 0, 0][:2, None], normal(3, 4, 2))
sample("index-rows", lambda np, x, i: x[i], normal(3, 2), ROWS)
sample("index-apart", lambda np, x, i: x[i, :, i[:, None]], normal(3, 2, 3), ROWS)
sample("index-inner", lambda np, x, i: x[1:, i, 0], normal(3, 3, 2), ROWS)
sample("index-mask", lambda np, x: x[:, ROWS > 0], normal(2, 4))


def updated(np, x, index, values, add):
    if not isinstance(x, np.ndarray) or hasattr(x, "at"):
        return x.at[index].add(values) if add else x.at[index].set(values)
    x = x.copy()
    np.add.at(x, index, values) if add else x.__setitem__(index, values)
    return x


sample("set-slice", lambda np, x, v: updated(np, x, np.s_[1:], v, False), normal(3, 2), normal(2))
sample("set-rows", lambda np, x, i, v: updated(np, x, i, v, False), normal(3), [2, 0], normal(2))
sample("add-rows", lambda np, x, i, v: updated(np, x, i, v, True), normal(3, 2), ROWS, normal(4, 1))


def log_total(np, x, axis=-1):
    return np.log(np.sum(np.exp(x), axis, keepdims=True))


sample("relu", lambda np, x: gt.nn.relu(x), normal(2, 3), reference=lambda np, x: x * (x > 0))
sample(
    "sigmoid",
    lambda np, x: gt.nn.sigmoid(x),
    normal(2, 3),
    reference=lambda np, x: 1 / (1 + np.exp(-x)),
)
sample(
    "softmax",
    lambda np, x: gt.nn.softmax(x, 0),
    normal(2, 3),
    reference=lambda np, x: np.exp(x - log_total(np, x, 0)),
)
sample(
    "log_softmax",
    lambda np, x: gt.nn.log_softmax(x),
    normal(2, 3),
    reference=lambda np, x: x - log_total(np, x),
)
sample(
    "logsumexp",
    lambda np, x: gt.special.logsumexp(x, 1),
    normal(2, 3),
    reference=lambda np, x: log_total(np, x)[:, 0],
)
sample(
    "cross_entropy",
    lambda np, x, labels: gt.nn.cross_entropy(x, labels),
    normal(4, 3),
    [2, 0, 1, 2],
    reference=lambda np, x, labels: np.mean((log_total(np, x) - x)[np.arange(4), labels]),
)
