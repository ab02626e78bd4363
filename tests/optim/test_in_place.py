"""Steps that overwrite the weights: nobody may notice, except by the memory that they save."""

import itertools
import threading

import numpy as np
import pytest
from support import assert_close, interrupted, peak_memory

import gradtape as gt
from gradtape.optim import in_place


class Copying(gt.optim.AdamW):
    """An `update` of one's own sends a step down the path that makes new arrays."""

    def update(self, *arguments):
        return super().update(*arguments)


@pytest.fixture(params=["NumPy", "machine code"])
def is_native(request, monkeypatch):
    monkeypatch.setattr(in_place, "REPEATS", 1)
    monkeypatch.setattr("gradtape.ops.updates.BLOCK", 16)
    monkeypatch.setattr(gt.config, "native", request.param != "NumPy")
    return gt.config.native


def address(variable):
    return np.asarray(variable).ctypes.data


def stepper(size=37):
    """Variables that equal the count of steps, a function that takes one, and the optimiser."""
    variables, optimizer = [gt.Variable(np.zeros(n)) for n in (size, ())], gt.optim.SGD(1.0)
    pairs = [(gt.constant(-np.ones(each.shape)), each) for each in variables]
    optimizer.apply_gradients(pairs)
    return variables, lambda: optimizer.apply_gradients(pairs), optimizer


def test_it_follows_the_path_that_copies_for_any_gradient(is_native):
    x = np.cos(np.arange(35.0)).reshape(5, 7)
    gradients = [x, x.T, x[::-1], np.broadcast_to(x[0], x.shape), x.astype("f4"), x[0, 0], x[:0]]
    found = []
    for optimizer in (gt.optim.AdamW(0.1), Copying(0.1)):
        variables = [gt.Variable(each + 1, dtype=float) for each in gradients]
        for _ in range(3):
            optimizer.apply_gradients(zip(gradients, variables, strict=True))
        found.append([variables, [list(each.values()) for each in optimizer.slots.values()]])
        if type(optimizer) is not Copying:
            assert sum(map(bool, optimizer._in_place._kernels.values())) == 5 * is_native
    assert_close(*found, rtol=1e-13)


HOLDERS = {
    "tensor": lambda v: v.read_value(),
    "view": lambda v: v[::-1],
    "array": lambda v: np.asarray(v)[1:],
    "buffer": lambda v: memoryview(np.asarray(v)),
    "export": lambda v: np.from_dlpack(v, copy=False),
    "variable": lambda v: gt.Variable(np.zeros(v.shape)).assign(v),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_only_what_nobody_holds_is_overwritten(is_native, hold):
    (v, _), step, _ = stepper()
    before = address(v)
    step()
    assert address(v) == before
    held = hold(v)
    step()
    assert set(held.tolist()) == {2} and set(v.tolist()) == {3}


def test_a_tape_keeps_the_old_value(is_native):
    (v, _), step, _ = stepper()
    with gt.GradientTape() as tape:
        y = np.sum(v * v)
    step()
    assert set(tape.gradient(y, v).tolist()) == {2}


def test_lent_memory_and_a_gradient_that_is_the_value_stay_as_they_are(is_native):
    lent, optimizer = np.arange(37.0), gt.optim.SGD(0.5)
    v = gt.Variable(np.zeros(37)).assign(gt.from_dlpack(lent, copy=False))
    for _ in range(2):
        optimizer.apply_gradients([(v[::-1], v)])
    assert_close([lent, v], [np.arange(37.0), 1.25 * lent - lent[::-1]])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("event", ["call", "c_return"])
def test_ctrl_c_leaves_a_whole_step_or_none(is_native, event):
    variables, step, optimizer = stepper()
    for calls in itertools.count():
        if not interrupted(step, calls, event=event):
            break
        assert {*variables[0].tolist(), variables[1].item()} == {optimizer.step.item()}
    assert 2 < optimizer.step < calls


@pytest.mark.parametrize("event", ["call", "c_return"])
def test_a_signal_handler_sees_whole_steps(is_native, event):
    (v, _), step, optimizer = stepper()
    seen = []
    for calls in itertools.count():
        if not interrupted(step, calls, event=event, by=lambda: seen.append(v.read_value())):
            break
        assert set(v.tolist()) == {optimizer.step.item()} == {calls + 2}
    assert all(set(each.tolist()) in ({i + 1}, {i + 2}) for i, each in enumerate(seen))


def test_another_thread_waits_for_the_step(monkeypatch):
    (v, _), step, _ = stepper()
    seen, write = [], in_place._write_pieces
    reader = threading.Thread(target=lambda: seen.extend(v.tolist()))

    def write_late(pieces):
        reader.start()
        reader.join(0.01)
        write(pieces)

    monkeypatch.setattr(in_place, "_write_pieces", write_late)
    step()
    reader.join()
    assert set(seen) == {2}


@pytest.mark.filterwarnings("error")
def test_a_warning_that_raises_leaves_a_whole_step():
    first, second = gt.Variable(1e308), gt.Variable(0.0)
    with pytest.raises(RuntimeWarning, match="overflow"):
        gt.optim.SGD(1.0).apply_gradients([(-1e308, first), (1.0, second)])
    assert first == np.inf and second == -1


def test_a_step_needs_no_second_copy():
    v, optimizer = gt.Variable(np.ones(2**20, np.float32)), gt.optim.Adam()
    pairs = [(v * 2, v)]
    optimizer.apply_gradients(pairs)
    peak = peak_memory(lambda: optimizer.apply_gradients(pairs))
    assert peak < v.nbytes / 4


def test_slots_that_are_read_replaced_or_cleared_between_steps(is_native):
    v, optimizer = gt.Variable(np.zeros(3)), gt.optim.SGD(1.0, momentum=0.5)

    def velocity_after_a_step():
        optimizer.apply_gradients([(np.ones(3), v)])
        return optimizer.slots[v]["velocity"]

    seen, unseen = velocity_after_a_step().read_value(), velocity_after_a_step()._read()
    assert [x.tolist()[0] for x in (velocity_after_a_step(), seen, unseen)] == [1.75, 1, 1.5]
    optimizer.slots[v]["velocity"] = gt.Variable(np.full(3, 4.0))
    assert set(velocity_after_a_step().tolist()) == {3}
    optimizer.slots.clear()
    assert set(velocity_after_a_step().tolist()) == {1}
    assert set(v.tolist()) == {-8.25}


@pytest.mark.parametrize("compile_step", [gt.function, lambda step: step])
def test_max_norm_scales_all_gradients_together(is_native, compile_step):
    a, b, optimizer = gt.Variable(np.zeros(25)), gt.Variable(np.float32(0)), gt.optim.SGD(1.0)
    gradients = [gt.constant(np.full(25, 0.6)), gt.constant(4, np.float32)]  # of norm 5

    @compile_step
    def step(limit):
        optimizer.apply_gradients(zip(gradients, [a, b], strict=True), max_norm=limit)

    for limit in (2.5, 2.5, 10.0):
        step(limit)
    for bad in (0, np.ones(2)):
        with pytest.raises(ValueError, match="max_norm"):
            step(bad)
    assert_close([a, b], [np.full(25, -1.2), np.float32(-8)])


def test_an_update_of_ones_own_is_compiled_in_a_hot_loop():
    found, optimizer = [], Copying(0.1)
    for each in (optimizer, gt.optim.AdamW(0.1)):
        found.append(v := gt.Variable([1.0, 2.0]))
        for _ in range(14):
            with gt.GradientTape() as tape:
                loss = np.sum(np.sin(v * v))
            each.apply_gradients([(tape.gradient(loss, v), v)])
    assert_close(*found, rtol=1e-12)
    assert [step.replays > 0 for step in optimizer._compiled.values()] == [True]


@pytest.mark.parametrize("misfit", [np.zeros(4), np.zeros(3, int), 0])
def test_a_slot_that_does_not_fit_fails_the_whole_step(is_native, misfit):
    a, b, optimizer = gt.Variable(np.zeros(3)), gt.Variable(np.zeros(3)), gt.optim.SGD(1.0, 0.5)
    pairs = [(np.ones(3), a), (np.ones(3), b)]
    optimizer.apply_gradients(pairs)
    optimizer.slots[b]["velocity"] = gt.Variable(misfit)
    with pytest.raises(ValueError, match=r"shape|int64"):
        optimizer.apply_gradients(pairs)
    assert {*a.tolist(), *b.tolist()} == {-1} and optimizer.step == 1


def test_shared_slots_and_slots_of_another_dtype(is_native):
    a, b, optimizer = gt.Variable(0.0), gt.Variable(0.0), gt.optim.SGD(1.0, 0.5)
    optimizer.apply_gradients([(1.0, a)])
    optimizer.slots[b] = optimizer.slots[a]
    optimizer.apply_gradients([(1.0, a), (10.0, b)])
    assert (a.item(), b.item()) == (-2.5, -10.5)
    optimizer.slots[a] = {"velocity": gt.Variable(np.longdouble(2))}
    optimizer.apply_gradients([(1.0, a)])
    assert a == -4.5


def test_a_gradient_is_clipped_before_it_is_narrowed():
    v = gt.Variable(np.float32(0))
    gt.optim.SGD(1.0).apply_gradients([(1e60, v)], max_norm=2.0)
    assert v == -2


def test_a_checkpoint_holds_one_step_though_training_goes_on(tmp_path, monkeypatch):
    variables, step, optimizer = stepper()
    write = np.lib.format.write_array
    monkeypatch.setattr(np.lib.format, "write_array", lambda *a, **k: (step(), write(*a, **k)))
    gt.save(tmp_path / "run", variables=variables, optimizer=optimizer)
    assert optimizer.step > 3
    gt.load(tmp_path / "run", variables=variables, optimizer=optimizer)
    assert {*variables[0].tolist(), variables[1].item(), optimizer.step.item()} == {1}
