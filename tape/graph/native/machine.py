"""Turning LLVM's text into code for this processor, once for each distinct kernel."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import llvmlite.binding as llvm

from gradtape.graph.native.ir import Code

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
_FEATURES = llvm.get_host_cpu_features()
VECTOR_BYTES = 64 if _FEATURES.get("avx512f") else 32 if _FEATURES.get("avx") else 16
REGISTERS = 32 if _FEATURES.get("avx512f") or _FEATURES.get("neon") else 16
_PARAMETERS = "ptr %slots, ptr %operands, i64 %first, i64 %end"
_REMEMBERED = 2048  # kernels


def cores() -> int:
    """How many threads a large loop may use. OMP_NUM_THREADS limits it, as it does for BLAS."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(available or 1, int(limit) or 1) if limit.isdigit() else available or 1


class Kernel(Protocol):
    """A hashable description of a function `(slots, operands, first task, end of tasks)`."""

    def write(self, code: Code) -> None: ...


class Compiled(NamedTuple):
    """A kernel's code, which lives as long as its engine."""

    address: int
    engine: Any


_compiled: OrderedDict[Kernel, Compiled] = OrderedDict()
_lock = threading.Lock()


def compile_module(text: str) -> Any:
    """An engine that holds the machine code of a module."""
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(
        llvm.get_host_cpu_name(), _FEATURES.flatten(), opt=1, jit=True
    )
    # A context of its own, so that the module's constants are freed with it.
    module = llvm.parse_assembly(text, llvm.create_context())
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def compile_kernels(kernels: Iterable[Kernel]) -> dict[Kernel, Compiled]:
    """The code of each kernel. Those that are new are compiled together."""
    with _lock:
        found = {kernel: _compiled.get(kernel) for kernel in kernels}
        new = [kernel for kernel, compiled in found.items() if compiled is None]
        functions, declarations = [], set()
        for number, kernel in enumerate(new):
            code = Code()
            kernel.write(code)
            declarations |= code.declarations
            functions += [
                f"define void @k{number}({_PARAMETERS}) nounwind {{",
                *code.lines,
                "ret void",
                "}",
            ]
        if new:
            engine = compile_module("\n".join([*functions, *declarations]))
        for number, kernel in enumerate(new):
            found[kernel] = _compiled[kernel] = Compiled(
                engine.get_function_address(f"k{number}"), engine
            )
        while len(_compiled) > _REMEMBERED:
            _compiled.popitem(last=False)
        return found  # type: ignore[return-value]
