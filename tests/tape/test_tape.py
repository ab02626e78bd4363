"""The low-level Tape: what it tracks, what it stores and when it lets go."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import new_op, watching

import gradtape as gt


@pytest.fixture(autouse=True)
def without_the_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def tape():
    tape = gt.Tape()
    tape.open()
    yield tape
    tape.close()


@pytest.fixture
def x(tape):
    x = gt.constant([1.0, 2.0])
    tape.watch(x)
    return x


def names(tape):
    return [op.op_name for op in tape.producers.values() if op.op_name != "Watch"]


def test_ids_are_never_reused():
    ids = [gt.constant(1.0).id for _ in range(100)]
    assert ids == sorted(set(ids))


def test_should_record_needs_one_tracked_float(tape, x):
    count, other = gt.constant(1), gt.constant(1.0)
    tape.watch(count)
    assert tape.should_record([other, x])
    assert tape.should_record([x * 2])
    assert not tape.should_record([count, other, 1.0, np.ones(2), x > 0, x.astype(int)])
    assert not tape.should_record([])
    tape.unwatch(x)
    assert not tape.should_record([x])


def test_a_record_has_flat_inputs_and_is_read_only(tape, x):
    joined = np.concatenate([x, np.ones(3), x], axis=-1)
    op = tape.producers[joined.id]
    assert (op.op_name, dict(op.attrs)) == ("Concatenate", {"axis": 0})
    assert [each.shape for each in op.inputs + op.outputs] == [(2,), (3,), (2,), (7,)]
    assert op.skip_input_indices == (1,)
    assert not any(isinstance(each, gt.Tensor) for each in op.inputs + op.outputs)
    with pytest.raises(KeyError):
        op.attrs["shape"]
    with pytest.raises(TypeError):
        op.attrs["axis"] = 1
    with pytest.raises(AttributeError):
        op.inputs = ()


def by_hand():
    registry = gt.GradientRegistry()
    registry.register("Scale", lambda op, grad: [grad * op.attrs["by"]] * len(op.inputs))
    return gt.Tape(registry=registry)


def test_recording_by_hand():
    tape, (a, b, y, z) = by_hand(), map(gt.constant, [1.0, 2.0, 9.0, 4.0])
    tape.watch(a)
    tape.record_operation("Scale", [[a, b], a], [y], {"by": 3})
    tape.record_operation("Scale", [b], [z], {"by": 2})
    assert names(tape) == ["Scale"]
    assert tape.compute_gradient([y], [a, b]) == [6, None]
    assert tape.compute_gradient([y, y], [a], [None, 10]) == [66]
    with pytest.raises(ValueError, match="2 entries for 1 targets"):
        tape.compute_gradient([y], [a], [1, 1])
    with pytest.raises(ValueError, match="both input and output"):
        tape.record_operation("Scale", [a], [a], {"by": 1})


def test_a_new_record_replaces_the_producer_of_its_output():
    tape, (a, b, y) = by_hand(), map(gt.constant, [1.0, 2.0, 6.0])
    tape.watch(y)
    tape.watch(a)
    tape.record_operation("Scale", [a], [b], {"by": 2})
    tape.record_operation("Scale", [b], [y], {"by": 3})
    assert tape.compute_gradient([y], [a]) == [6]


def test_a_branch_is_freed_when_its_last_tensor_dies(tape, x):
    a = np.sin(x)
    b, kept = np.exp(a), np.cos(x)
    del a
    assert names(tape) == ["Sin", "Exp", "Cos"]
    del b
    assert names(tape) == ["Cos"]
    assert_array_equal(tape.compute_gradient([kept], [x])[0].numpy(), -np.sin([1, 2]))


def test_delete_trace_is_idempotent_and_keeps_watches(tape, x):
    a = x * x
    b = a * 3
    for tensor in (a, a, a, x):
        tape.delete_trace(tensor.id)
    assert tape.compute_gradient([b], [x])[0].tolist() == [6, 12]
    with pytest.raises(TypeError, match=r"tensor\.id"):
        tape.delete_trace(a)


def test_an_output_that_the_user_dropped_still_serves_the_second_derivative():
    def rule(op, by_sine, by_cosine):
        sine, cosine = op.outputs
        return by_sine * cosine - by_cosine * sine

    both = new_op(lambda x: (np.sin(x), np.cos(x)), rule, saves="outputs")
    third = gt.grad(gt.grad(gt.grad(lambda x: both(x)[0])))
    assert third(0.3) == -np.cos(0.3)


def test_a_loop_of_dead_ends_leaves_nothing_behind(tape, x):
    for _ in range(100):
        np.sum(np.exp(x) * x).item()
    assert list(tape.producers) == [x.id]


@pytest.mark.parametrize("end", ["gradient", "release", "reset", "drop"])
def test_saved_values_go_when_the_tape_is_done(end):
    with watching(np.ones(1000), persistent=end != "gradient") as (tape, x):
        saved = np.exp(x)
        y, value = saved.sum(), weakref.ref(saved._value)
    del saved
    assert value() is not None
    if end == "gradient":
        tape.gradient(y, x)
    elif end == "drop":
        del tape
    else:
        getattr(tape, end)()
    assert value() is None


@pytest.mark.parametrize(("size", "most_bytes"), [(5000, 0), (1000, 2**20)])
def test_values_that_no_rule_reads_are_not_kept_beyond_a_spare_megabyte(size, most_bytes):
    with watching(np.ones(size)) as (tape, x):
        y, values = x, []
        for _ in range(300):
            between = y + 1
            y = between * gt.constant(np.ones(size))
            values.append(weakref.ref(between._value))
        del between
        assert sum(value().nbytes for value in values if value() is not None) <= most_bytes
    assert_array_equal(tape.gradient(y, x), np.ones(size))


def test_memory_is_flat_over_many_steps():
    w, data = gt.Variable(np.ones(100)), gt.constant(np.ones((3, 100)))

    def train(steps):
        for _ in range(steps):
            with gt.GradientTape() as tape:
                loss = np.sum(np.tanh(data @ w)[1:])
            w.assign_sub(0.01 * tape.gradient(loss, w))
        # Collecting also empties Python's own caches of small objects.
        return gc.collect(), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (_, before), (in_cycles, after) = train(20), train(500)
    finally:
        tracemalloc.stop()
    assert in_cycles == 0
    assert after - before < 16 * 500  # less than one small object for each step


def test_a_long_tape_is_swept_and_freed_without_recursion(tape, x):
    y = x
    for _ in range(50_000):
        y = y + x
    tape.close()
    assert tape.compute_gradient([y], [x])[0].tolist() == [50_001, 50_001]
    del y
    assert names(tape) == []
