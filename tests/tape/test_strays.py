"""Threads and tasks: each has its own tapes, and work that a tape missed is never lost silently."""

import asyncio
import contextvars
import math
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
from support import watching

import gradtape as gt


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.Context().run, function, *args).result()


def test_threads_with_their_own_tapes_share_variables_and_tensors():
    v, x, together = gt.Variable(2.0), gt.constant(3.0), threading.Barrier(4, timeout=60)

    def work(power):
        with gt.GradientTape() as tape:
            tape.watch(x)
            together.wait()
            y = x * v**power
            together.wait()
        return [float(each) for each in tape.gradient(y, [v, x])] + [float(x)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, [1, 2, 3, 4]))
    assert results == [[3, 2, 3], [12, 4, 3], [36, 8, 3], [96, 16, 3]]


def test_no_concurrent_update_of_a_variable_is_lost():
    count = gt.Variable(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [count.assign_add(1) for _ in range(300)], range(4)))
    assert count == 1200


@pytest.mark.parametrize("work", [np.sin, lambda x: np.sin(x * 2)[()], lambda x: gt.sin([x, x])])
@pytest.mark.parametrize("given", ["variable", "watched", "result"])
def test_a_target_that_a_worker_helped_to_compute_raises(work, given):
    v = gt.Variable(1.0)
    with watching(2.0) as (tape, x):
        y = x * v + in_thread(work, {"variable": v, "watched": x, "result": x * v}[given])
    with pytest.raises(RuntimeError, match="another thread"):
        tape.gradient(y, [x, v])


@pytest.mark.parametrize("work", [math.sin, np.asarray, lambda x: float(x * 2)])
@pytest.mark.parametrize("computed", [False, True])
def test_a_worker_cannot_turn_a_tracked_tensor_into_numbers(work, computed):
    with watching(2.0) as (_, x), pytest.raises(TypeError, match="another thread"):
        in_thread(work, x * x if computed else x)


def test_a_worker_may_evaluate_the_model_and_log_while_a_tape_records():
    v = gt.Variable([3.0])
    with gt.GradientTape() as tape:
        y = v * v
        loss = y * in_thread(gt.stop_gradient, y) * gt.stop_gradient(in_thread(abs, v))
        assert in_thread(lambda: [float(each * 2) for each in v]) == [6]
        assert in_thread(lambda: float(np.sum(v * v))) == 9
        assert in_thread(lambda: (y * 2).item()) == 18
    assert tape.gradient(loss, v) == 6 * 9 * 3


def by_future(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def by_finished_future(work):
    pool = ThreadPoolExecutor(1)
    wait([future := pool.submit(work)])
    pool.shutdown(wait=False)
    return future.result()


def by_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


def by_thread_pool(work):
    with ThreadPool(1) as pool:
        return pool.apply(work)


@pytest.mark.parametrize("by", [by_future, by_finished_future, by_thread, by_thread_pool])
@pytest.mark.parametrize("convert", [math.sin, np.asarray, lambda t: gt.constant(float(t))])
def test_numbers_from_a_job_that_the_block_waited_for_are_refused(by, convert):
    v = gt.Variable(2.0)
    with gt.GradientTape(persistent=True) as tape:
        before = v * 0.5
        number = by(lambda: contextvars.Context().run(lambda: convert(v * 2)))
        with_it, without_it = np.sin(v * (number + 1)), before * v**2
    assert tape.gradient(without_it, v) == 6
    with pytest.raises(RuntimeError, match="a worker's numbers"):
        tape.gradient(with_it, v)


def test_an_evaluation_that_is_collected_after_the_block_is_no_part_of_it():
    v = gt.Variable(2.0)
    with ThreadPoolExecutor(1) as evaluator:
        for _ in range(12):  # until the tape is hot
            with gt.GradientTape() as tape:
                wait([score := evaluator.submit(contextvars.Context().run, lambda: float(v * 2))])
                loss = v * by_future(lambda: 3.0)  # as a data loader would
            assert (score.result(), tape.gradient(loss, v)) == (4, 3)


def test_a_worker_that_is_given_the_context_is_recorded():
    with watching(2.0) as (tape, x), ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(contextvars.copy_context().run, pow, x, n) for n in range(1, 4)]
        y = sum(job.result() for job in jobs)
    assert tape.gradient(y, x) == 1 + 4 + 12


def test_interleaved_tasks_keep_their_tapes_apart():
    v = gt.Variable(2.0)

    async def work(power):
        with gt.GradientTape() as tape:
            y = 1
            for _ in range(power):
                y = y * v
                await asyncio.sleep(0)
        return tape.gradient(y, v).item()

    async def main():
        return await asyncio.gather(work(3), work(1), work(2))

    assert asyncio.run(main()) == [12, 1, 4]


async def square(x):
    return x * x


def test_a_task_is_recorded_until_the_block_ends():
    async def main():
        with watching(3.0, persistent=True) as (tape, x):
            inside, late = await asyncio.create_task(square(x)), asyncio.create_task(square(x))
        return tape.gradient(inside, x), tape.gradient(await late, x)

    assert asyncio.run(main()) == (6, None)


def test_a_task_that_outlives_its_tape_is_a_stranger_to_the_next():
    async def main():
        v = gt.Variable(3.0)
        with gt.GradientTape():
            worker = asyncio.create_task(square(v))
        with gt.GradientTape() as tape:
            y = v + await worker
        tape.gradient(y, v)

    with pytest.raises(RuntimeError, match="another thread or task"):
        asyncio.run(main())


def test_an_override_holds_only_in_its_own_thread():
    with gt.registry.override("Sin", lambda op, grad: grad * 7):
        assert [gt.grad(np.sin)(0.0), in_thread(gt.grad(np.sin), 0.0)] == [7, 1]


@pytest.mark.parametrize("work", [float, math.sin, np.asarray])
def test_a_worker_cannot_turn_a_variable_into_numbers_by_accident(work):
    v = gt.Variable(2.0)
    with gt.GradientTape():
        assert in_thread(v.item) == 2
        with pytest.raises(TypeError, match="another thread"):
            in_thread(work, v)


def by_late_tape(x, slope):
    with gt.GradientTape() as outer:
        outer.watch(x)
        found = slope()
    return outer.gradient(found, x)


def by_late_accumulator(x, slope):
    with gt.ForwardAccumulator(x, 1.0) as outer:
        found = slope()
    return outer.jvp(found)


@pytest.mark.parametrize("late", [by_late_tape, by_late_accumulator])
@pytest.mark.parametrize("around", [lambda f: f, gt.function, gt.vmap])
@pytest.mark.parametrize("inside", ["gradient", "jacobian", "vmap"])
def test_a_missed_forward_pass_raises_whoever_else_listens(late, around, inside):
    def second(xs):
        with gt.GradientTape(persistent=True) as inner:
            inner.watch(x := np.sum(xs))
            y = np.sin(x) ** 2
        if inside == "vmap":
            return late(x, lambda: gt.vmap(lambda s: inner.gradient(y, x, s))(np.ones(2)))
        return late(x, lambda: getattr(inner, inside)(y, x))

    with pytest.raises((RuntimeError, LookupError), match="missed part of"):
        around(second)(gt.constant(np.ones(3)))
