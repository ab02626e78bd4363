"""Recovering from Ctrl-C, which can strike as `__exit__` begins and so leave a block unfinished."""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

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
