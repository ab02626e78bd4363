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
_MODULES_IN_ENGINE = 128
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


def _target_machine() -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        llvm.get_host_cpu_name(), _FEATURES.flatten(), opt=1, jit=True
    )


class _Compiler:
    """Compiles modules, and loads them into an engine. An engine is large, so modules share one."""

    def __init__(self) -> None:
        self.machine = _target_machine()
        self.engine: Any = None
        self.modules = 0

    def load(self, text: str) -> Any:
        """The engine that now holds this module's code."""
        if self.modules % _MODULES_IN_ENGINE == 0:  # an old engine goes when its kernels have gone
            self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
        self.modules += 1
        # A context of its own, so that the module's constants are freed with it.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = self.machine.triple, str(self.machine.target_data)
            self.engine.add_object_file(
                llvm.ObjectFileRef.from_data(self.machine.emit_object(module))
            )
        self.engine.finalize_object()
        return self.engine


compiler = _Compiler()
_compiled: OrderedDict[Kernel, Compiled] = OrderedDict()
_lock = threading.Lock()


def compile_kernels(kernels: Iterable[Kernel]) -> dict[Kernel, Compiled]:
    """The code of each kernel. Those that are new are compiled together."""
    with _lock:
        found = {kernel: _compiled.get(kernel) for kernel in kernels}
        new = [kernel for kernel, compiled in found.items() if compiled is None]
        names = {kernel: f"kernel{compiler.modules}.{i}" for i, kernel in enumerate(new)}
        lines, declarations = [], set()
        for kernel, name in names.items():
            code = Code()
            kernel.write(code)
            declarations |= code.declarations
            lines += [f"define void @{name}({_PARAMETERS}) nounwind {{", *code.lines, "ret void }"]
        engine: Any = compiler.load("\n".join([*lines, *declarations])) if new else None
        for kernel, name in names.items():
            found[kernel] = _compiled[kernel] = Compiled(engine.get_function_address(name), engine)
        while len(_compiled) > _REMEMBERED:
            _compiled.popitem(last=False)
        return found  # type: ignore[return-value]
