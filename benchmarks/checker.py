"""Gradient checkers side by side: misses and false alarms on hard cases, then speed.

Run `python -m benchmarks.checker` from the project's root. Every checker has its default settings.
"""

import argparse
import importlib.util
import itertools
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import gradtape as gt
from benchmarks.tables import describe_machine, format_memory, format_time, markdown_table

Case = dict[str, Any]
_op_numbers = itertools.count()


def gradtape_accepts(case: Case) -> bool:
    """Anything but a pass raises, so an inconclusive verdict on a right rule is a false alarm."""
    name = f"BenchmarkCase{next(_op_numbers)}"
    gt.register_gradient(name)(lambda op, grad: case["backward"](grad, *op.inputs))
    op = gt.register_op(name, case["forward"])
    return bool(gt.check_gradient(op, *case["inputs"], raise_on_failure=False))


def torch_accepts(case: Case) -> bool:
    """`torch.autograd.gradcheck` on a custom `Function`."""
    import torch

    def arrays(tensors: Any) -> list[np.ndarray]:
        return [x.detach().resolve_conj().numpy().copy() for x in tensors]

    class Op(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *inputs: Any) -> Any:
            context.save_for_backward(*inputs)
            return torch.from_numpy(np.array(case["forward"](*arrays(inputs))))

        @staticmethod
        def backward(context: Any, grad: Any) -> Any:
            gradients = case["backward"](*arrays([grad, *context.saved_tensors]))
            return tuple(torch.from_numpy(np.array(each)) for each in gradients)

    inputs = [torch.tensor(x, requires_grad=True) for x in case["inputs"]]
    return bool(torch.autograd.gradcheck(Op.apply, inputs))


def jax_accepts(case: Case) -> bool:
    """`jax.test_util.check_grads` on a `custom_vjp`. JAX's complex gradients are conjugates."""
    import jax
    from jax.test_util import check_grads

    jax.config.update("jax_enable_x64", True)

    def forward(*inputs: Any) -> Any:
        return case["forward"](*map(np.array, inputs))

    def backward(inputs: Any, grad: Any) -> Any:
        gradients = case["backward"](np.conj(np.array(grad)), *map(np.array, inputs))
        return tuple(np.asarray(np.conj(each)) for each in gradients)

    op = jax.custom_vjp(forward)
    op.defvjp(lambda *inputs: (forward(*inputs), inputs), backward)
    check_grads(op, case["inputs"], order=1, modes=["rev"])
    return True


def tensorflow_accepts(case: Case) -> bool:
    """`tf.test.compute_gradient` gives no verdict, so `TestCase.assertAllClose` supplies one."""
    import tensorflow as tf

    @tf.custom_gradient
    def op(*inputs: Any) -> Any:
        def backward(grad: Any) -> Any:
            gradients = case["backward"](np.array(grad), *map(np.array, inputs))
            return [tf.constant(each) for each in gradients]

        return tf.constant(case["forward"](*map(np.array, inputs))), backward

    analytic, numeric = tf.test.compute_gradient(op, [tf.constant(x) for x in case["inputs"]])
    for one, other in zip(analytic, numeric, strict=True):
        tf.test.TestCase().assertAllClose(one, other)
    return True


CHECKERS: dict[str, Callable[[Case], bool]] = {
    "gradtape": gradtape_accepts,
    "torch": torch_accepts,
    "jax": jax_accepts,
    "tensorflow": tensorflow_accepts,
}


def score(accepts: Callable[[Case], bool], cases: list[Case]) -> list[str]:
    """Return the misses and the false alarms, each out of how many there could be."""
    errors = {False: 0, True: 0}
    for case in cases:
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                accepted = accepts(case)
        except Exception:  # the peers object by raising
            accepted = False
        errors[case["correct"]] += accepted != case["correct"]
    totals = {correct: sum(case["correct"] == correct for case in cases) for correct in errors}
    return [f"{errors[correct]} of {totals[correct]}" for correct in errors]


def accuracy_table(checkers: list[str]) -> str:
    """Score each checker on the two sets of cases in `tests/`."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    common = importlib.import_module("gradient_rules").CASES
    harder = importlib.import_module("harder_gradient_rules").CASES
    # A checker that builds whole Jacobians would spend minutes on the largest cases.
    harder = [case for case in harder if sum(x.size for x in case["inputs"]) <= 1000]
    rows = [
        [name, *score(CHECKERS[name], common), *score(CHECKERS[name], harder)] for name in checkers
    ]
    header = ["Checker", "Misses", "False alarms", "Misses (harder)", "False alarms (harder)"]
    return markdown_table(header, rows)


def seconds(run: Callable[[], Any], repeats: int) -> float:
    """Return the median time of a call."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def speed_table(size: int, with_torch: bool) -> str:
    """Time the check of `sin` on `size` elements, and trace our memory at two sizes."""
    rng = np.random.default_rng(0)
    gt.check_gradient(np.sin, rng.normal(size=3))
    rows, times = [], []
    for x in (rng.normal(size=size), rng.normal(size=10 * size)):
        times.append(seconds(lambda x=x: gt.check_gradient(np.sin, x), repeats=9))
        tracemalloc.start()
        gt.check_gradient(np.sin, x)
        peak = format_memory(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        rows.append(["gradtape", f"{x.size:,}", format_time(times[-1]), "-", peak])
    if with_torch:
        import torch

        t = torch.tensor(rng.normal(size=size), requires_grad=True)
        torch.autograd.gradcheck(torch.sin, t[:3])
        for label, fast in (("torch", False), ("torch, fast_mode=True", True)):
            taken = seconds(
                lambda fast=fast: torch.autograd.gradcheck(torch.sin, t, fast_mode=fast),
                repeats=9 if fast else 1,
            )
            rows.append([label, f"{size:,}", format_time(taken), f"{taken / times[0]:.3g}x", "-"])
    return markdown_table(["Checker", "Elements", "Time", "Over ours", "Peak memory"], rows)


def main() -> None:
    """Print the tables for the checkers that are installed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["accuracy", "speed"])
    parser.add_argument("--checkers", nargs="+", choices=CHECKERS, default=list(CHECKERS))
    parser.add_argument("--size", type=int, default=10_000, help="elements in the timed check")
    options = parser.parse_args()
    checkers = [name for name in options.checkers if importlib.util.find_spec(name)]
    print(describe_machine(["numpy", *checkers]))
    if options.only != "speed":
        print("\n" + accuracy_table(checkers))
    if options.only != "accuracy":
        print("\n" + speed_table(options.size, "torch" in checkers))


if __name__ == "__main__":
    main()
