"""`why_none` names each cause of a missing gradient, before and after the tape is used up."""

import numpy as np
import pytest
from support import new_op, watching

import gradtape as gt


def paused(tape, x):
    with tape.stop_recording():
        return x * 2


def declared_flat(tape, x):
    op = new_op(np.exp)
    gt.registry.not_differentiable(op.op.name)
    return op(x)


CAUSES = {
    "gt.stop_gradient": lambda tape, x: gt.stop_gradient(x),
    ".numpy()": lambda tape, x: gt.constant(x.numpy()),
    ".item()": lambda tape, x: gt.constant(x.item()),
    ".tolist()": lambda tape, x: gt.constant(x.tolist()),
    "int64": lambda tape, x: x.astype(np.int64).astype(float),
    "Greater": lambda tape, x: (x > 0) * 1.0,
    "initial value": lambda tape, x: gt.Variable(x) * 2,
    "assign": lambda tape, x: gt.Variable(0.0).assign_add(x) * 2,
    "not recording": paused,
    "declared not differentiable": declared_flat,
    "returned None": lambda tape, x: new_op(np.exp, lambda op, grad: None)(x),
}


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("depth", [0, 2])
def test_a_cut_is_named_even_once_its_branch_is_freed(cause, depth):
    with watching(3.0, 1.0) as (tape, x, other):
        y = CAUSES[cause](tape, np.sin(x * 2) if depth else x) * other
    before = tape.why_none(y, x)
    assert cause in before
    assert tape.gradient(y, x) is None
    assert tape.why_none(y, x) == before


def test_a_whole_path_needs_no_explanation():
    with watching(3.0) as (tape, x):
        y = x * gt.stop_gradient(x)
    assert tape.why_none(y, x) is None
    assert tape.gradient(y, x) == 3
    assert tape.why_none([y], x) is None


def test_sources_that_the_tape_never_followed():
    frozen, unread, used = gt.Variable(1.0, trainable=False), gt.Variable(1.0), gt.Variable(1.0)
    with gt.GradientTape() as tape, gt.GradientTape(watch_accessed_variables=False) as manual:
        y = frozen * used
    assert "trainable=False" in tape.why_none(y, frozen)
    assert "never read" in tape.why_none(y, unread)
    assert "never watched" in tape.why_none(y, gt.constant(1.0))
    assert "int64" in tape.why_none(y, gt.constant(1))
    assert "watch_accessed_variables=False" in manual.why_none(y, used)


def test_unused_sources_and_unrecorded_targets():
    with watching(1.0, 2.0) as (tape, x, unused):
        y = x * x
    assert "unused" in tape.why_none(y, unused)
    assert "outside the block" in tape.why_none(y * 2, x)


def test_a_target_from_outside_the_block_is_named_despite_a_cut_elsewhere():
    with watching(1.0) as (tape, x):
        y = np.where(x > 0, x, 0)
    assert "outside the block" in tape.why_none(y * 2, x)


def test_why_none_takes_one_source():
    with watching(1.0, 2.0) as (tape, x, y), pytest.raises(TypeError, match="one source"):
        tape.why_none(x, [x, y])
