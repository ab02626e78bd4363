"""Turning a forward function and a rule into an op, as a user of the checker would."""

import itertools

import gradtape as gt

_numbers = itertools.count()


def op_with_rule(forward, backward, name="Case", **traits):
    """A new op whose gradient is `backward(upstream, *inputs)`."""
    name = f"{name}{next(_numbers)}"
    gt.register_gradient(name)(lambda op, upstream: backward(upstream, *op.inputs))
    return gt.register_op(name, forward, **traits)


def check_rule(forward, backward, *inputs, **options):
    """The report on such an op."""
    op = op_with_rule(forward, backward)
    return gt.check_gradient(op, *inputs, raise_on_failure=False, **options)


def check_case(case, **options):
    return check_rule(case["forward"], case["backward"], *case["inputs"], **options)
