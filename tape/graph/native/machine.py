"""Turning LLVM's text into code for this processor, once for each distinct kernel."""

import ctypes
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import llvmlite.binding as llvm

from gradtape.graph.native.ir import Code
from gradtape.ops.threads import cores, keep_off, this_core

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
_FEATURES = llvm.get_host_cpu_features()
VECTOR_BYTES = 64 if _FEATURES.get("avx512f") else 32 if _FEATURES.get("avx") else 16
REGISTERS = 32 if _FEATURES.get("avx512f") or _FEATURES.get("neon") else 16
_PARAMETERS = "ptr %slots, ptr %operands, i64 %first, i64 %end"
_LOADS_IN_ENGINE = 128
_LINES_FOR_A_CORE = 300  # about ten milliseconds
_REMEMBERED = 2048  # kernels
_idle_machines: deque[Any] = deque(maxlen=1)  # each is large
_LLVM = llvm.ffi.lib
# What `emit_object` calls. llvmlite wraps it in one lock for all threads, but LLVM itself only
# asks that no two of them share a context or a machine.
_emit = _LLVM.LLVMPY_TargetMachineEmitToMemory
_emit = getattr(_emit, "_cfn", _emit)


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


def _object_code(text: str) -> bytes:
    """Compile a module. Several threads may do so at once, each with a machine and a context."""
    try:
        machine = _idle_machines.pop()
    except IndexError:
        machine = _target_machine()
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
        llvm.ffi.OutputString() as error,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        if not (buffer := _emit(machine, module, True, error)):
            raise RuntimeError(str(error))
    _idle_machines.append(machine)
    start, size = _LLVM.LLVMPY_GetBufferStart(buffer), _LLVM.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    _LLVM.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def _object_codes(texts: Sequence[str]) -> list[bytes]:
    """Compile some modules, each in a thread of its own."""
    codes: dict[str, bytes] = {}

    core = this_core and this_core()

    def work(text: str) -> None:
        if this_core:
            keep_off(core, [threading.current_thread()])
        codes[text] = _object_code(text)

    threads = [threading.Thread(target=work, args=(text,)) for text in texts[1:]]
    for thread in threads:
        thread.start()
    codes[texts[0]] = _object_code(texts[0])
    for thread in threads:
        thread.join()
    return [codes.get(text) or _object_code(text) for text in texts]  # which raises any error here


class _Compiler:
    """Compiles modules, and loads them into an engine. An engine is large, so modules share one."""

    def __init__(self) -> None:
        self.engine: Any = None
        self.loads = 0

    def load(self, *texts: str) -> Any:
        """The engine that now holds the code of these modules."""
        if self.loads % _LOADS_IN_ENGINE == 0:  # an old engine goes when its kernels have gone
            self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
        self.loads += 1
        for code in _object_codes(texts):
            self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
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
        names = {kernel: f"kernel{compiler.loads}.{i}" for i, kernel in enumerate(new)}
        engine: Any = compiler.load(*_modules(names)) if new else None
        for kernel, name in names.items():
            found[kernel] = _compiled[kernel] = Compiled(engine.get_function_address(name), engine)
        while len(_compiled) > _REMEMBERED:
            _compiled.popitem(last=False)
        return found  # type: ignore[return-value]


def _modules(names: dict[Kernel, str]) -> list[str]:
    """The text of some kernels, as a module for each core, all about equally long."""
    codes = {name: Code() for name in names.values()}
    for kernel, name in names.items():
        kernel.write(codes[name])
    length = sum(len(code.lines) for code in codes.values())
    modules: list[list[str]] = [[] for _ in range(min(cores(), 1 + length // _LINES_FOR_A_CORE))]
    for name, code in sorted(codes.items(), key=lambda item: -len(item[1].lines)):
        head = f"define void @{name}({_PARAMETERS}) nounwind {{"
        min(modules, key=len).extend([head, *code.lines, "ret void }"])
    declarations = {line for code in codes.values() for line in code.declarations}
    return ["\n".join([*lines, *declarations]) for lines in modules if lines]
