"""Spoil each built-in rule in turn: the checker must catch every fault that changes a gradient."""

import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import pytest
from samples import SAMPLES
from support import of_floats, random_like

import gradtape as gt
from gradtape.gradcheck import Failure
from gradtape.gradcheck.picture import Picture
from gradtape.ops.indexing import Piece

# Factors for the gradient of an op's first input, which is one term of the chain rule, and for
# those of the others.
FAULTS = {"sign": (-1, -1), "scale": (1.001, 1.001), "dropped term": (0, 1)}


def scaled(gradient, factor):
    if isinstance(gradient, Piece):
        return gradient._replace(values=gradient.values * factor)
    return None if gradient is None else gradient * factor


def planted(name, fault):
    rule = gt.registry.lookup(name)

    def spoilt(op, *upstreams):
        first, gradients = op.needs.index(True), rule.backward(op, *upstreams)
        return [scaled(gradient, fault[i != first]) for i, gradient in enumerate(gradients)]

    return gt.registry.override(name, dataclasses.replace(rule, backward=spoilt))


def recorded(f, xs):
    tape, inputs = gt.Tape(), list(map(gt.array, xs))
    for x in inputs:
        tape.watch(x)
    tape.open()
    outputs = f(*inputs)
    tape.close()
    return tape, outputs, inputs


def gradient_of_squares(f, *xs):
    tape, outputs, inputs = recorded(f, xs)
    return [g for g in tape.compute_gradient(outputs, inputs, outputs) if g is not None]


@functools.cache
def users_of_rules():
    """For each rule, the functions that use it, the smallest first. Some only gradients do."""
    direct, indirect = {}, {}
    for sample in sorted(SAMPLES.values(), key=lambda each: sum(x.size for x in each.args)):
        value, xs = of_floats(sample)
        for users, f in (
            (direct, value),
            (indirect, functools.partial(gradient_of_squares, value)),
        ):
            tape, outputs, inputs = recorded(f, xs)
            for name in {op.op_name for op in tape.plan(outputs, inputs).operations}:
                users.setdefault(name, []).append((f, xs))
    on_devices = [(round_trip, [np.array([0.5, -1.5])])]
    return {"EnterDevice": on_devices, "LeaveDevice": on_devices} | indirect | direct


def round_trip(x):
    parallel = gt.distribute.ParallelDevice(["cpu:0", "cpu:0"])
    return list(parallel.unpack(np.sin(parallel.pack([x, x * x]))))


def changed_by(name, fault):
    """A function of one small array whose gradient the fault changes, and that array; or None."""

    def gradients(f, xs):
        tape, outputs, inputs = recorded(f, xs)
        return tape.compute_gradient(outputs, inputs, random_like(outputs))

    for f, xs in users_of_rules()[name][:20]:
        before = gradients(f, xs)
        with planted(name, fault):
            after = gradients(f, xs)
        for i in sorted(range(len(xs)), key=lambda i: xs[i].size):
            if before[i] is not None and not np.allclose(after[i], before[i], 1e-5, 1e-10):
                fixed = list(map(gt.constant, xs))
                return functools.partial(with_argument, f, fixed, i), xs[i]
    return None


def with_argument(f, xs, i, x):
    return f(*xs[:i], x, *xs[i + 1 :])


def built_in_rules():
    dir(gt.special)  # loads the rules of SciPy's functions
    dir(gt.distribute)  # and those of devices
    rules = gt.registry.table()
    return sorted(name for name, rule in rules.items() if rule.backward and not rule.foreign)


@pytest.mark.parametrize("name", built_in_rules())
def test_every_fault_that_changes_a_gradient_is_caught(name, monkeypatch):
    # Only the verdict counts here, and explaining it takes longer than reaching it.
    monkeypatch.setattr("gradtape.gradcheck.check.blame", lambda _, failure, __: failure)
    unexplained = SimpleNamespace(picture=Picture, failure=lambda: Failure("a planted fault"))
    monkeypatch.setattr("gradtape.gradcheck.judge.Diagnosis", lambda *_: unexplained)
    verdicts = {}
    for label, fault in FAULTS.items():
        if changed := changed_by(name, fault):
            with planted(name, fault):
                verdicts[label] = gt.check_gradient(*changed, raise_on_failure=False).verdict
    assert verdicts == dict.fromkeys(verdicts, "fail")
    assert verdicts or not changed_by(name, (0, 0))  # a step function's zeros cannot be spoilt
