"""Writes `docs/ops.md` from gradtape's own tables: `make docs`.

The tests check the two lists below against NumPy, and against the gradients that the samples give.
"""

import sys
import textwrap

import numpy as np
from numpy.testing import overrides

import gradtape as gt
from gradtape.ops.overrides import IMPLEMENTATIONS

NO_DERIVATIVE = {
    "Step functions, whose gradient is zeros": (
        "around ceil empty_like fix floor floor_divide ones_like rint round spacing trunc "
        "zeros_like"
    ),
    "Positions": (
        "argmax argmin argpartition argsort argwhere digitize flatnonzero lexsort nanargmax "
        "nanargmin nonzero ravel_multi_index searchsorted unravel_index"
    ),
    "Tests and counts": (
        "all allclose any array_equal array_equiv count_nonzero equal greater greater_equal "
        "isclose iscomplex isfinite isin isinf isnan isneginf isposinf isreal less less_equal "
        "linalg.matrix_rank logical_and logical_not logical_or logical_xor not_equal signbit"
    ),
    "Integer arithmetic": (
        "bitwise_and bitwise_count bitwise_invert bitwise_left_shift bitwise_not bitwise_or "
        "bitwise_right_shift bitwise_xor gcd invert lcm left_shift right_shift"
    ),
    "Shapes, dtypes and memory": (
        "can_cast common_type diag_indices_from einsum_path iscomplexobj isrealobj "
        "may_share_memory min_scalar_type ndim result_type shape shares_memory size "
        "tril_indices_from triu_indices_from"
    ),
    "Text and files": "array2string array_repr array_str save savetxt savez savez_compressed",
}
UNSUPPORTED = {
    "They write into an array. Use `t.at[i].set(v)` or `np.where`": (
        "copyto fill_diagonal place put put_along_axis putmask"
    ),
    "They take dates, which tensors do not hold": (
        "busday_count busday_offset datetime_as_string is_busday isnat"
    ),
    "They take integers, which no tape tracks": "ix_ packbits unpackbits",
    "Only some versions of NumPy have them. Use `np.isin`, `np.min`, `np.max` or `np.sort`": (
        "in1d minmax top_k"
    ),
}

PAGE = """\
# Supported functions

`make docs` generates this page. [Conventions](conventions.md) covers kinks, ties, complex numbers
and the calls that NumPy does not dispatch.

## With a derivative

These {count} names, aliases counted, take tensors and have NumPy's signatures. Each has a twin of
the same name under `gt`, which also makes tensors from plain arrays.

### `np`

{numpy}

### `np.linalg`

{linalg}

`gt.linalg` also has `cho_factor`, `cho_solve`, `expm` and `solve_triangular`, as in `scipy.linalg`.

### `np.fft`

{fft}

### Elsewhere

The functions of `np.emath`, `np.lib.stride_tricks.sliding_window_view`, and the ufunc methods
`reduce`, `accumulate` and `outer` take tensors too. `gt.segment_sum`, `gt.segment_mean` and
`gt.segment_max` reduce ragged groups of rows.

### `gt.special`

{special}

SciPy's own functions of these names take tensors directly, except for `log_softmax`, `logsumexp`,
`multigammaln`, `polygamma` and `softmax`, which are not ufuncs. Asking for the derivative by a
Bessel function's order, or by a shape parameter of an incomplete gamma or beta function, raises
`LookupError`.

## With no derivative

These work on tracked tensors.

{no_derivative}

## Not supported

These raise `TypeError` for a tracked tensor, and otherwise run as in NumPy.

{unsupported}

## Primitive ops

All of the above are built from {op_count} ops. Tapes, `gt.registry` and `gt.list_ops()` know them
by these names.

{ops}
"""


def dispatching_names():
    """Every function of np, np.linalg and np.fft that hands a tensor argument to gradtape."""
    ufuncs = overrides.get_overridable_numpy_ufuncs()
    functions = {}
    for prefix, module in (("", np), ("linalg.", np.linalg), ("fft.", np.fft)):
        for name, value in vars(module).items():
            dispatches = hasattr(value, "_implementation") or (callable(value) and value in ufuncs)
            if dispatches and not name.startswith("_"):
                functions[prefix + name] = value
    return functions


def names_in(groups):
    """All the names in one of the lists above."""
    return {name for names in groups.values() for name in names.split()}


def differentiable_names():
    """The dispatching names that have a derivative other than zero."""
    supported = {name for name, value in dispatching_names().items() if value in IMPLEMENTATIONS}
    return supported - names_in(NO_DERIVATIVE)


def listing(names):
    """Names as a paragraph of code spans."""
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


def table(header, rows):
    """A Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def grouped(heading, groups):
    """A table of one of the lists above."""
    rows = [[key, listing(names.split()).replace("\n", " ")] for key, names in groups.items()]
    return table([heading, "Functions"], rows)


def page():
    """The text of the page."""
    ops = gt.list_ops()  # which also loads those that are defined on first use
    names = differentiable_names()
    special = [name for name in dir(gt.special) if not name.startswith("_")]
    by_kind = {}
    for op in ops:
        by_kind.setdefault((op.kind, op.gradient), []).append(op.name)
    rows = [[*key, listing(found).replace("\n", " ")] for key, found in sorted(by_kind.items())]
    return PAGE.format(
        count=len(names),
        numpy=listing(name for name in names if "." not in name),
        linalg=listing(name.removeprefix("linalg.") for name in names if "linalg." in name),
        fft=listing(name.removeprefix("fft.") for name in names if "fft." in name),
        special=listing(special),
        no_derivative=grouped("Kind", NO_DERIVATIVE),
        unsupported=grouped("Reason", UNSUPPORTED),
        op_count=len(ops),
        ops=table(["Kind", "Gradient", "Ops"], rows),
    )


if __name__ == "__main__":
    sys.stdout.write(page())
