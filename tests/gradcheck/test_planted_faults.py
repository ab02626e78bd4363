"""Spoil each built-in rule in turn: the checker must catch every fault that changes a gradient."""

import dataclasses
import functools

import numpy as np
import pytest
from samples import SAMPLES
from support import of_floats, random_like

import gradtape as gt
from gradtape.ops.indexing import Piece


def scaled(gradient, factor):
    if isinstance(gradient, Piece):
        return gradient._replace(values=gradient.values * factor)
    return None if gradient is None else gradient * factor


FAULTS = {
    "sign": lambda gradients, last: [scaled(each, -1) for each in gradients],
    "scale": lambda gradients, last: [scaled(each, 1.001) for each in gradients],
    # What one input contributes is one term of the chain rule.
    "dropped term": lambda gradients, last: [
        scaled(each, int(i != last)) for i, each in enumerate(gradients)
    ],
}


def planted(name, fault):
    rule = gt.registry.lookup(name)

    def spoilt(op, *upstreams):
        last = max(i for i, needed in enumerate(op.needs) if needed)
        return fault(rule.backward(op, *upstreams), last)

    return gt.registry.override(name, dataclasses.replace(rule, backward=spoilt))


def recorded(f, xs):
    tape, inputs = gt.Tape(), list(map(gt.array, xs))
    for x in inputs:
        tape.watch(x)
    tape.open()
    outputs = f(*inputs)
    tape.close()
    return tape, outputs, inputs


def gradient_function(f, xs):
    """f's gradient for fixed upstreams, with no ops of its own for a fault to spoil twice."""
    weights = random_like(f(*xs))

    def gradient(*xs):
        tape, outputs, inputs = recorded(f, xs)
        return [g for g in tape.compute_gradient(outputs, inputs, weights) if g is not None]

    return gradient


def rules_used_by(f, xs):
    tape, outputs, inputs = recorded(f, xs)
    return {op.op_name for op in tape.plan(outputs, inputs).operations}


@functools.cache
def users_of_rules():
    """For each rule, the functions that use it, the smallest first. Some only gradients do."""
    direct, indirect = {}, {}
    for sample in sorted(SAMPLES.values(), key=lambda each: sum(x.size for x in each.args)):
        value, xs = of_floats(sample)
        for users, f in ((direct, value), (indirect, gradient_function(value, xs))):
            for name in rules_used_by(f, xs):
                users.setdefault(name, []).append((f, xs))
    return indirect | direct


def changes(f, xs, name, fault):
    gradient = gradient_function(f, xs)
    before = gradient(*xs)
    with planted(name, fault):
        after = gradient(*xs)
    return any(
        not np.allclose(a, b, rtol=1e-5, atol=1e-10) for a, b in zip(after, before, strict=True)
    )


def built_in_rules():
    return sorted(
        name for name, rule in gt.registry.table().items() if rule.backward and not rule.foreign
    )


@pytest.mark.parametrize("name", built_in_rules())
def test_every_fault_that_changes_a_gradient_is_caught(name):
    users = users_of_rules().get(name, [])[:20]
    for label, fault in FAULTS.items():
        for f, xs in users:
            if changes(f, xs, name, fault):
                with planted(name, fault):
                    report = gt.check_gradient(f, *xs, raise_on_failure=False)
                assert report.verdict == "fail", label
                break
        else:  # only a step function, whose gradient is zero, cannot be spoilt
            assert users
            assert not any(changes(*user, name, FAULTS["sign"]) for user in users)
