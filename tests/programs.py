"""A Hypothesis strategy for whole random programs.

    @quick(50)
    @given(programs())
    def test_something(program):
        program(np, *program.args)       # a tuple of arrays; `np` may be jax.numpy
        program.loss(np, *program.args)  # one scalar that depends on all of them

The arguments may be arrays or tensors. A program is straight-line source code, so a failure
prints as a function that can be pasted into a test. At `program.args` every value is finite and
of moderate size, and no kink or tie is near, so differences can check the derivatives. No shape
depends on a value, so a program also runs under `vmap` and traces.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

MARGIN = 1e-2  # the least distance from a kink
LARGEST = 8  # a larger value is scaled down
MOST_ELEMENTS = 200


def quick(examples):
    """Settings for a property test that tries the same examples on every run."""
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@dataclass(frozen=True, repr=False)
class Program:
    source: str
    args: tuple  # float64 arrays

    @functools.cached_property
    def function(self):
        namespace = {}
        exec(self.source, namespace)
        return namespace["program"]

    def __call__(self, np, *args):
        return self.function(np, *args)

    def loss(self, np, *args):
        # Unequal weights, so that a gradient in the wrong place shows.
        return sum(np.sum(y * _weights(y.shape)) for y in self(np, *args))

    def __repr__(self):
        return f"\n{self.source}\nargs = {self.args!r}\n"


def _weights(shape):
    return np.cos(1.0 + np.arange(math.prod(shape))).reshape(shape)


# A step is `step(draw, x, y)`, for two earlier values. It gives an expression in {x} and {y}, or
# None if it does not suit them.

SMOOTH_OF_ONE = [
    "np.sin({x})",
    "np.cos({x})",
    "np.tanh({x})",
    "np.exp(-{x} * {x})",
    "np.log1p({x} ** 2)",
    "np.log(2 + np.sin({x}))",
    "np.sqrt(1 + np.square({x}))",
    "-{x}",
    "2 - 0.5 * {x}",
    "{x} ** 3",
    "1 / (2 + np.cos({x}))",
]
SMOOTH_OF_TWO = [
    "{x} + {y}",
    "{x} - {y}",
    "{x} * {y}",
    "{x} / (1 + {y} * {y})",
    "(1.5 + np.sin({x})) ** np.cos({y})",
]


def _broadcast(x, y):
    return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))


def _axis(draw, ndim):
    return draw(st.integers(-ndim, ndim - 1))


def _axes(draw, x):
    axis = draw(st.none() | hnp.valid_tuple_axes(x.ndim))
    return axis, f"axis={axis}, keepdims={draw(st.booleans())}"


def of_one(draw, x, y):
    return draw(st.sampled_from(SMOOTH_OF_ONE))


def of_two(draw, x, y):
    return draw(st.sampled_from(SMOOTH_OF_TWO)).replace("{y}", _fitted(x, y))


def _fitted(x, y):
    return "{y}" if _broadcast(x, y) else "np.mean({y})"


def reduction(draw, x, y):
    return f"np.{draw(st.sampled_from(['sum', 'mean']))}({{x}}, {_axes(draw, x)[1]})"


def product(draw, x, y):
    if x.ndim == 0:
        return None
    if 0 < y.ndim <= 2 and len(y) == x.shape[-1]:
        return "{x} @ {y}"
    return "{x} @ np.sin({x})" if x.ndim == 1 else "{x} @ np.swapaxes(np.cos({x}), -1, -2)"


def rearrangement(draw, x, y):
    order = tuple(draw(st.permutations(range(x.ndim))))
    choices = [
        f"np.transpose({{x}}, {order})",
        f"np.reshape({{x}}, {tuple(x.shape[i] for i in order)})",
        "np.ravel({x})",
        f"np.expand_dims({{x}}, {_axis(draw, x.ndim + 1)})",
        f"np.broadcast_to({{x}}, {(2, *x.shape)})",
    ]
    return draw(st.sampled_from(choices))


def join(draw, x, y):
    other = "{y}" if x.shape == y.shape else "np.cos({x})"
    if x.ndim and draw(st.booleans()):
        return f"np.concatenate([{{x}}, {other}], axis={_axis(draw, x.ndim)})"
    return f"np.stack([{{x}}, {other}], axis={_axis(draw, x.ndim + 1)})"


def indexing(draw, x, y):
    if x.ndim == 0:
        return "{x}[None]"
    axis = draw(st.integers(0, x.ndim - 1))
    position = st.integers(-x.shape[axis], x.shape[axis] - 1)
    several = st.lists(position, min_size=1, max_size=4).map("np.array({})".format)
    entry = draw(position | st.sampled_from(["::-1", "1:", ":-1", "::2", "None"]) | several)
    return f"{{x}}[{':, ' * axis}{entry}]"


def kink_of_one(draw, x, y):
    if min(np.abs(x - kink).min() for kink in (-1, 0, 1)) < MARGIN:
        return None
    choices = ["np.abs({x})", "np.maximum({x}, 0)", "np.clip({x}, -1, 1)", "{x} * np.sign({x})"]
    return draw(st.sampled_from(choices))


def kink_of_two(draw, x, y):
    if np.abs(x - (y if _broadcast(x, y) else y.mean())).min() < MARGIN:
        return None
    choices = [
        "np.maximum({x}, {y})",
        "np.minimum({x}, {y})",
        "np.where({x} > {y}, np.sin({x}), {x} * {y})",
    ]
    return draw(st.sampled_from(choices)).replace("{y}", _fitted(x, y))


def extreme(draw, x, y):
    name = draw(st.sampled_from(["max", "min"]))
    axis, keywords = _axes(draw, x)
    best = getattr(np, name)(x, axis, keepdims=True)
    if np.sum(np.abs(x - best) < MARGIN) > best.size:
        return None
    return f"np.{name}({{x}}, {keywords})"


SMOOTH = (of_two, of_one, of_two, reduction, product, rearrangement, join, indexing)
KINKED = (kink_of_one, kink_of_two, extreme)
ELEMENTWISE = (of_two, of_one, kink_of_one, kink_of_two)


@st.composite
def programs(draw, steps=SMOOTH + KINKED, max_steps=10, max_args=3):
    """Programs made of the given kinds of step. Each returns all the values that it left unused."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    count = draw(st.integers(1, max_args))
    base = draw(hnp.array_shapes(min_dims=0, max_dims=3, max_side=4))
    smaller = hnp.broadcastable_shapes(base, max_dims=len(base), max_side=4)
    shapes = [base] + [draw(smaller) for _ in range(count - 1)]
    args = tuple(np.asarray(rng.normal(size=shape)) for shape in shapes)

    values = {f"x{i}": x for i, x in enumerate(args)}
    lines, unused = [f"def program(np, {', '.join(values)}):"], dict.fromkeys(values)
    for number in range(draw(st.integers(1, max_steps))):
        earlier = st.sampled_from(list(values)[::-1])  # the simplest program is a chain
        x, y = draw(earlier), draw(earlier)
        template = draw(st.sampled_from(steps))(draw, values[x], values[y]) or "np.sin({x})"
        expression = template.format(x=x, y=y)
        value = np.asarray(eval(expression, {"np": np}, values))
        if not 0 < value.size <= MOST_ELEMENTS or value.ndim > 4:
            continue
        if (largest := np.abs(value).max()) > LARGEST:
            expression, value = f"({expression}) / {math.ceil(largest)}", value / math.ceil(largest)
        unused.pop(x, None)
        unused.pop(y if "{y}" in template else x, None)
        values[f"v{number}"], unused[f"v{number}"] = value, None
        lines.append(f"    v{number} = {expression}")
    lines.append(f"    return ({', '.join(unused)},)")
    return Program("\n".join(lines), args)
