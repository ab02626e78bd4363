"""Random programs that are hard on a compiler: any size, layout and dtype, NaN and infinity.

Their values are small integers, so the order of a sum does not matter, and neither a tie nor a
comparison can go another way through rounding. Inexact functions come only at the very end.
"""

import numpy as np
from replays import eagerly, laid_out, whole_numbers

import gradtape as gt

SMALL = [
    (),
    (1,),
    (7,),
    (33,),
    (0,),
    (3, 5),
    (1, 9),
    (17, 1),
    (4, 0),
    (8, 16),
    (2, 3, 19),
    (3, 1, 2, 5),
]
LARGE = [
    (100_003,),
    (301, 263),
    (3, 30_011),
    (20_011, 3),
    (37, 41, 53),
    (256, 256),
    (2, 130, 2, 129),
]
DTYPES = ["f8"] * 5 + ["f4"] * 5 + ["f2", "c16", "i8", "i4", "?", "i1"]

EXACT = [
    *["{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} * {n}", "{n} - {x}", "-{x}", "{x} ** 2"],
    *["{x} * 1", "{x} / 1", "{x} ** 3", "abs({x})", "np.sign({x})", "np.floor({x} / 2)"],
    *["np.maximum({x}, {y})", "np.minimum({x}, {n})", "gt.nn.relu({x})", "np.clip({x}, -1, {n})"],
    *["{x} > {y}", "{x} == {y}", "{x} <= {n}", "np.isnan({x})", "np.isfinite({x})", "~{x}"],
    *[
        "{x} & {y}",
        "np.logical_xor({x}, {y})",
        "np.where({x} > 0, {y}, {n})",
        "np.where({x}, {x}, {y})",
    ],
    *["{x}.astype('{dtype}')", "np.zeros_like({x}) + {y}", "gt.stop_gradient({x})", "{x} % 3"],
    *[f"np.{name}({{x}}, {{axes}})" for name in ("sum", "sum", "max", "min", "any", "all")],
    *["{x} - np.max({x}, {axes}, keepdims=True)", "{y} * np.sum({x}, {axes}, keepdims=True)"],
    *["{x}.transpose({order})", "{x}.T", "{x}.ravel()", "{x}.reshape({shape}[::-1])", "{x}[None]"],
    *[
        "np.broadcast_to({x}, (2, *{shape}))",
        "np.broadcast_to({y}, {shape})",
        "np.flip({x}, {axes})",
    ],
    *[
        "np.broadcast_to(2.0, {shape}) * {x}",
        "{x} + np.arange({shape}[-1])",
        "np.ones({shape}) * {y}",
    ],
    *["{x}[{index}]", "{x}[{index}]", "{x}[1:] - {x}[:-1]", "{x}[..., 1:] * {x}[..., :-1]"],
    *["{x}.at[{index}].set({n})", "{x}.at[{index}].add({x}[{index}])", "{x}[np.array([0, -1, 0])]"],
    *["{x}.at[{index}].set({y}[{index}])", "np.pad({x}, (1, 2))", "np.roll({x}, 1, {axis})"],
    *["np.concatenate([{x}, {y}, {x}], {axis})", "np.stack([{x}, {y}], {axis})"],
    *[
        "{x} @ {y}",
        "{x} @ {y}.mT",
        "{x}.mT @ {y}",
        "np.cumsum({x}, {axis})",
        "np.sort({x}, {axis})",
    ],
]
INEXACT = [
    *[
        "np.exp({x} / 64)",
        "np.tanh({x})",
        "np.sin({x})",
        "np.log({x})",
        "np.sqrt({x})",
        "{x} / {y}",
    ],
    *[
        "gt.nn.sigmoid({x})",
        "np.mean({x}, {axes})",
        "gt.nn.softmax({x}, {axis})",
        "abs({x}) ** 1.5",
    ],
    *["gt.nn.log_softmax({x}, {axis})", "gt.special.logsumexp({x}, {axes})", "np.var({x}, {axes})"],
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _index(rng, shape):
    entries = [":", ":", "1:", ":-1", "1:-1", "::2", "::-1", "-2::-3", "0", "-1", "None", "2:3"]
    index = [pick(rng, entries) for _ in range(rng.integers(len(shape) + 1))]
    index.insert(rng.integers(len(index) + 1), "...")
    return ", ".join(index)


def _expression(rng, templates, values):
    names = list(values)
    x = pick(rng, names[-2:] if rng.random() < 0.5 else names)
    shape = values[x].shape
    return pick(rng, templates).format(
        x=x,
        y=pick(rng, names),
        n=pick(rng, ["2", "-1.0", "0", "True", "number", "number", "np.float32(2)"]),
        dtype=pick(rng, DTYPES),
        shape=shape,
        axis=rng.integers(len(shape) or 1),
        axes=tuple(np.flatnonzero(rng.random(len(shape)) < 0.5).tolist()),
        order=tuple(rng.permutation(len(shape)).tolist()),
        index=_index(rng, shape),
    )


class RoughProgram:
    """`function(*arguments())` gives a tuple. The last argument is a Python float."""

    def __init__(self, seed, shapes, steps=12):
        self.rng = rng = np.random.default_rng(seed)
        base, dtype = pick(rng, shapes), pick(rng, DTYPES[:10])
        self.forms = [(base, dtype)]
        for _ in range(2):
            shape = tuple(n if rng.random() < 0.7 else 1 for n in base[rng.integers(2) :])
            self.forms.append((shape, dtype if rng.random() < 0.6 else pick(rng, DTYPES)))
        self.specials = [np.nan, np.inf, -np.inf, -0.0] if rng.random() < 0.4 else [-0.0]

        *arrays, number = self.arguments()
        values = {f"x{i}": gt.constant(x) for i, x in enumerate(arrays)}
        lines, results = [f"def function({', '.join(values)}, number):"], []
        namespace = {"np": np, "gt": gt}
        while len(lines) <= steps:
            exact = len(lines) < steps - 1
            text = _expression(rng, EXACT if exact else INEXACT, values)
            try:
                value = eagerly(eval, text, {**namespace, "number": number}, values)
            except (TypeError, ValueError, IndexError, OverflowError):
                continue  # the step does not suit these values
            if value.size > 4 * arrays[0].size + 500 or (exact and not _is_moderate(value)):
                continue
            name = f"v{len(lines)}"
            lines.append(f"    {name} = {text}")
            if exact:
                values[name] = value
            if len(lines) > steps - 3 or rng.random() < 0.3:
                results.append(name)
        self.source = "\n".join([*lines, f"    return {', '.join(results)}"])
        exec(self.source, namespace)
        self.function = namespace["function"]

    def arguments(self):
        """New values, in new layouts."""
        rng, arrays = self.rng, []
        for shape, dtype in self.forms:
            x = whole_numbers(rng, shape, dtype)
            if x.dtype.kind == "f" and x.size:
                x.flat[rng.integers(x.size, size=2)] = rng.choice(self.specials, 2)
            arrays.append(laid_out(rng, x))
        return [*arrays, float(rng.integers(2, 4))]

    def __repr__(self):
        return f"{self.source}\n# for {self.forms} with {self.specials}"


def _is_moderate(tensor):
    x = np.asarray(tensor)
    return np.abs(x[np.isfinite(x)] * 1.0).max(initial=0) < 500
