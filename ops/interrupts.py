"""Recovering from Ctrl-C, which can strike as `__exit__` or `__del__` begins."""

import _thread
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gradtape.ops.float_errors import ERRSTATE
from gradtape.ops.listeners import OPEN, STACK, current

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def unwinding(f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A function that, if it fails, leaves the listeners and `np.errstate` as it found them."""

    @functools.wraps(f)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        stack, errstate, already_open = current(), ERRSTATE.get(), OPEN.copy()
        try:
            return f(*args, **kwargs)
        except BaseException:
            for listener in OPEN[::-1]:
                if listener.thread == threading.get_ident() and listener not in already_open:
                    listener.close()
            STACK.set(stack)
            ERRSTATE.set(errstate)
            raise

    return guarded


class _CtrlC:
    """Presses Ctrl-C as it dies. A plain call would interrupt the very function that made it."""

    __del__ = staticmethod(_thread.interrupt_main)


def _press_again(usual: Callable[[Any], Any], ignored: Any) -> Any:
    """Python ignores errors in `__del__`, where a loop of small ops spends part of its time."""
    if ignored.exc_type is KeyboardInterrupt and ignored.exc_traceback:
        module = str(ignored.exc_traceback.tb_frame.f_globals.get("__name__"))
        if module.startswith("gradtape.") and threading.current_thread() is threading.main_thread():
            return _CtrlC()  # which Python drops once this hook has returned
    return usual(ignored)


sys.unraisablehook = functools.partial(_press_again, sys.unraisablehook)
