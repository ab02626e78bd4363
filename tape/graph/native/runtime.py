"""The fixed machine code: it checks arrays, runs a table of kernels, and shares work out.

Threads take tasks from a counter, so the caller never waits for a worker that is still waking up.
"""

import ctypes
import functools
import os
import platform
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.graph.native.machine import compiler
from gradtape.ops.buffers import aligned_bytes
from gradtape.ops.threads import helpers

_HEADER = object.__basicsize__
_PAUSE = "call void @llvm.x86.sse2.pause()" if platform.machine() in ("x86_64", "AMD64") else ""
_IDLE_SPINS = 20_000  # after which a worker goes back to sleep: some hundreds of microseconds

# A row of the table of steps is (kernel, operands, tasks, grain). A job is (unclaimed range,
# pieces done, row, slots, patience), with the range as two 32-bit halves. `bind` reads the fields
# that NumPy's C interface documents for an array: data, ndim, shape, strides, base and dtype.
# A NumPy scalar or a Python float has its value where an array has the first of these.
_SOURCE = f"""
define i64 @bind(ptr %tuple, ptr %table, ptr %slots, i64 %count) nounwind {{
start:
  br label %next
next:
  %i = phi i64 [0, %start], [%i1, %good]
  %row = phi ptr [%table, %start], [%next.row, %good]
  %all = icmp eq i64 %i, %count
  br i1 %all, label %done, label %item
item:
  %items = getelementptr i8, ptr %tuple, i64 {tuple.__basicsize__}
  %item.at = getelementptr ptr, ptr %items, i64 %i
  %array = load ptr, ptr %item.at
  %type.at = getelementptr i8, ptr %array, i64 {_HEADER - 8}
  %type = load i64, ptr %type.at
  %head = getelementptr i8, ptr %array, i64 {_HEADER}
  %wanted = load {{i64, i64, i64}}, ptr %row
  %first.axis = getelementptr i64, ptr %row, i64 3
  %is.array = icmp eq i64 %type, {id(np.ndarray)}
  br i1 %is.array, label %fields, label %scalar
scalar:
  %wanted.type = extractvalue {{i64, i64, i64}} %wanted, 2
  %same.type = icmp eq i64 %type, %wanted.type
  br i1 %same.type, label %good, label %bad
fields:
  %record = load {{ptr, i32, ptr, ptr, ptr, i64}}, ptr %head
  %data = extractvalue {{ptr, i32, ptr, ptr, ptr, i64}} %record, 0
  %ndim32 = extractvalue {{ptr, i32, ptr, ptr, ptr, i64}} %record, 1
  %shape = extractvalue {{ptr, i32, ptr, ptr, ptr, i64}} %record, 2
  %strides = extractvalue {{ptr, i32, ptr, ptr, ptr, i64}} %record, 3
  %dtype = extractvalue {{ptr, i32, ptr, ptr, ptr, i64}} %record, 5
  %ndim = sext i32 %ndim32 to i64
  %wanted.dtype = extractvalue {{i64, i64, i64}} %wanted, 0
  %wanted.ndim = extractvalue {{i64, i64, i64}} %wanted, 1
  %same.dtype = icmp eq i64 %dtype, %wanted.dtype
  %same.ndim = icmp eq i64 %ndim, %wanted.ndim
  %same = and i1 %same.dtype, %same.ndim
  br i1 %same, label %axis, label %bad
axis:
  %a = phi i64 [0, %fields], [%a1, %compare]
  %axes = phi ptr [%first.axis, %fields], [%axes1, %compare]
  %all.axes = icmp eq i64 %a, %ndim
  br i1 %all.axes, label %good, label %compare
compare:
  %length.at = getelementptr i64, ptr %shape, i64 %a
  %stride.at = getelementptr i64, ptr %strides, i64 %a
  %length = load i64, ptr %length.at
  %stride = load i64, ptr %stride.at
  %pair = load {{i64, i64}}, ptr %axes
  %wanted.length = extractvalue {{i64, i64}} %pair, 0
  %wanted.stride = extractvalue {{i64, i64}} %pair, 1
  %same.length = icmp eq i64 %length, %wanted.length
  %same.stride = icmp eq i64 %stride, %wanted.stride
  %no.steps = icmp eq i64 %length, 1
  %fine.stride = or i1 %same.stride, %no.steps
  %fine = and i1 %same.length, %fine.stride
  %a1 = add i64 %a, 1
  %axes1 = getelementptr i64, ptr %axes, i64 2
  br i1 %fine, label %axis, label %bad
good:
  %address = phi ptr [%head, %scalar], [%data, %axis]
  %next.row = phi ptr [%first.axis, %scalar], [%axes, %axis]
  %i1 = add i64 %i, 1
  %slot.at = getelementptr ptr, ptr %slots, i64 %i
  store ptr %address, ptr %slot.at
  br label %next
bad:
  ret i64 %i
done:
  ret i64 -1
}}

; Take one piece of the job and run it. The caller takes from the front and workers from the
; back, so that from one loop to the next each thread tends to meet the data that it wrote.
define internal i1 @take(ptr %job, i1 %front) nounwind {{
start:
  br label %try
try:
  %range = load atomic i64, ptr %job acquire, align 8
  %low = and i64 %range, 4294967295
  %high = lshr i64 %range, 32
  %some = icmp ult i64 %low, %high
  br i1 %some, label %claim, label %none
claim:
  %change = select i1 %front, i64 1, i64 -4294967296
  %rest = add i64 %range, %change
  %attempt = cmpxchg ptr %job, i64 %range, i64 %rest acq_rel acquire
  %won = extractvalue {{i64, i1}} %attempt, 1
  br i1 %won, label %work, label %try
work:
  %last = sub i64 %high, 1
  %piece = select i1 %front, i64 %low, i64 %last
  %what.at = getelementptr i64, ptr %job, i64 2
  %what = load {{ptr, ptr}}, ptr %what.at
  %row.at = extractvalue {{ptr, ptr}} %what, 0
  %slots = extractvalue {{ptr, ptr}} %what, 1
  %row = load {{ptr, ptr, i64, i64}}, ptr %row.at
  %kernel = extractvalue {{ptr, ptr, i64, i64}} %row, 0
  %operands = extractvalue {{ptr, ptr, i64, i64}} %row, 1
  %tasks = extractvalue {{ptr, ptr, i64, i64}} %row, 2
  %grain = extractvalue {{ptr, ptr, i64, i64}} %row, 3
  %first = mul i64 %piece, %grain
  %beyond = add i64 %first, %grain
  %end = call i64 @llvm.smin.i64(i64 %beyond, i64 %tasks)
  call void %kernel(ptr %slots, ptr %operands, i64 %first, i64 %end)
  %done.at = getelementptr i64, ptr %job, i64 1
  %before = atomicrmw add ptr %done.at, i64 1 release
  ret i1 true
none:
  ret i1 false
}}

; Wait a moment, and count that. Giving up the core takes longer than a small step, so it is rare.
define internal i64 @relax(i64 %spins) nounwind {{
start:
  {_PAUSE}
  %spins1 = add i64 %spins, 1
  %turn = and i64 %spins1, 127
  %due = icmp eq i64 %turn, 0
  br i1 %due, label %yield, label %done
yield:
  %ignored = call i32 @sched_yield()
  br label %done
done:
  ret i64 %spins1
}}

define void @run(ptr %slots, ptr %table, ptr %table.end, ptr %job) nounwind {{
start:
  %has_job = icmp ne ptr %job, null
  %done.at = getelementptr i64, ptr %job, i64 1
  br label %next
next:
  %row.at = phi ptr [%table, %start], [%following, %alone], [%following, %wait]
  %finished = icmp eq ptr %row.at, %table.end
  br i1 %finished, label %done, label %step
step:
  %following = getelementptr i64, ptr %row.at, i64 4
  %row = load {{ptr, ptr, i64, i64}}, ptr %row.at
  %kernel = extractvalue {{ptr, ptr, i64, i64}} %row, 0
  %operands = extractvalue {{ptr, ptr, i64, i64}} %row, 1
  %tasks = extractvalue {{ptr, ptr, i64, i64}} %row, 2
  %grain = extractvalue {{ptr, ptr, i64, i64}} %row, 3
  %large = icmp sgt i64 %tasks, %grain
  %shared = and i1 %large, %has_job
  br i1 %shared, label %post, label %alone
alone:
  call void %kernel(ptr %slots, ptr %operands, i64 0, i64 %tasks)
  br label %next
post:
  %last = sub i64 %tasks, 1
  %whole = udiv i64 %last, %grain
  %pieces = add i64 %whole, 1
  %job.row = getelementptr i64, ptr %job, i64 2
  %job.slots = getelementptr i64, ptr %job, i64 3
  store i64 0, ptr %done.at
  store ptr %row.at, ptr %job.row
  store ptr %slots, ptr %job.slots
  %range = shl i64 %pieces, 32
  store atomic i64 %range, ptr %job release, align 8
  br label %work
work:
  %more = call i1 @take(ptr %job, i1 true)
  br i1 %more, label %work, label %wait
wait:
  %spins = phi i64 [0, %work], [%spins1, %pause]
  %count = load atomic i64, ptr %done.at acquire, align 8
  %complete = icmp eq i64 %count, %pieces
  br i1 %complete, label %next, label %pause
pause:
  %spins1 = call i64 @relax(i64 %spins)
  br label %wait
done:
  ret void
}}

; The usual case in one call. A plan is (forms, slots, number of arrays, table, end of table).
define i64 @bind_and_run(ptr %tuple, ptr %plan.at, ptr %job) nounwind {{
start:
  %plan = load {{ptr, ptr, i64, ptr, ptr}}, ptr %plan.at
  %forms = extractvalue {{ptr, ptr, i64, ptr, ptr}} %plan, 0
  %slots = extractvalue {{ptr, ptr, i64, ptr, ptr}} %plan, 1
  %count = extractvalue {{ptr, ptr, i64, ptr, ptr}} %plan, 2
  %table = extractvalue {{ptr, ptr, i64, ptr, ptr}} %plan, 3
  %table.end = extractvalue {{ptr, ptr, i64, ptr, ptr}} %plan, 4
  %after.arena = getelementptr ptr, ptr %slots, i64 1
  %misfit = call i64 @bind(ptr %tuple, ptr %forms, ptr %after.arena, i64 %count)
  %fits = icmp slt i64 %misfit, 0
  br i1 %fits, label %go, label %done
go:
  call void @run(ptr %slots, ptr %table, ptr %table.end, ptr %job)
  br label %done
done:
  ret i64 %misfit
}}

define void @help(ptr %job) nounwind {{
start:
  br label %look
look:
  %idle = phi i64 [0, %start], [0, %look], [%idle1, %pause]
  %worked = call i1 @take(ptr %job, i1 false)
  br i1 %worked, label %look, label %pause
pause:
  %idle1 = call i64 @relax(i64 %idle)
  %patience.at = getelementptr i64, ptr %job, i64 4
  %patience = load atomic i64, ptr %patience.at monotonic, align 8
  %patient = icmp ult i64 %idle1, %patience
  br i1 %patient, label %look, label %done
done:
  ret void
}}

declare i64 @llvm.smin.i64(i64, i64)
declare void @llvm.x86.sse2.pause()
declare i32 @sched_yield()
"""

_engine = compiler.load(
    _SOURCE.replace("sched_yield", "SwitchToThread") if os.name == "nt" else _SOURCE
)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_engine))  # workers may still be in it at exit
_ADDRESS = ctypes.c_void_p
bind_and_run = ctypes.CFUNCTYPE(ctypes.c_int64, *[_ADDRESS] * 3)(
    _engine.get_function_address("bind_and_run")
)
run = ctypes.CFUNCTYPE(None, *[_ADDRESS] * 4)(_engine.get_function_address("run"))
_help = ctypes.CFUNCTYPE(None, _ADDRESS)(_engine.get_function_address("help"))


class Workers:
    """The helper threads, while they run machine code for one caller, who holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._memory = aligned_bytes(64).view(np.int64)
        self._memory[:] = 0
        self.job = self._memory.ctypes.data
        self._look_for_work = functools.partial(_help, self.job)

    def lend(self, work: Callable[[int | None], Any]) -> Any:
        """Call `work` with the workers' job, or with None if they are serving another thread."""
        has_lock: list[bool] = []
        try:
            # In one call, so that an interrupt cannot come between taking the lock and noting it.
            has_lock.extend(map(self.lock.acquire, [False]))
            return work(self.job if True in has_lock else None)
        finally:
            if True in has_lock:
                self.lock.release()

    def wake(self) -> None:
        """Have the workers look for work for a while."""
        self._memory[4] = _IDLE_SPINS
        helpers.call(self._look_for_work)

    def rest(self) -> None:
        """Stop the workers now, because BLAS or a large kernel is about to use the cores."""
        self._memory[4] = 0


workers = Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=workers.__init__)  # type: ignore[misc]
