"""`Route`: the way that a call takes through users' bytecode.

A stand-in for a number hides from `isinstance(x, float)`, but not from `type(x)` or `hasattr`. Such
a test gives the same answer for every value. So if it could lead a graph astray in a later call, a
run on stand-ins parts from a run on the numbers in this one.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any


class Route:
    """A digest of the instructions that ran in some frames. A debugger still hears of them all."""

    def __init__(self) -> None:
        self.digest = 0
        self.has_begun = False
        self._other_hook: Any = None

    def begin(self, undo: list[Callable[[], object]]) -> None:
        """Make sure that frames report. If that takes a trace hook, `undo` gets its removal."""
        self.has_begun = True
        if not self._is_heard():  # there is no hook, or one in C that ignores `frame.f_trace`
            self._other_hook = sys.gettrace()
            undo.append(partial(sys.settrace, self._other_hook))
            sys.settrace(self.on_call)
        self.digest = 0

    def _is_heard(self) -> bool:
        self.follow(sys._getframe())
        return self.digest != 0

    def follow(self, frame: FrameType) -> None:
        """Take in what a frame runs from now on."""
        if self.has_begun:
            frame.f_trace, frame.f_trace_opcodes = _Follower(self, frame.f_trace), True

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """The trace hook, which only passes a call on to the hook that it replaced."""
        if not self._other_hook:
            return None
        follower = self._other_hook(frame, event, argument)
        sys.settrace(self.on_call)  # coverage.py's hook has just put itself back
        return follower


class _Follower:
    """One frame's trace function. Instructions go to a route, and all else to the one it had."""

    def __init__(self, route: Route, other: Any) -> None:
        self._route = route
        self.other: Any = other.other if type(other) is _Follower else other  # a generator resumes

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "opcode":
            route = self._route
            route.digest = hash((route.digest, frame.f_code.co_firstlineno, frame.f_lasti))
        elif self.other:
            self.other = self.other(frame, event, argument) or self.other
        return self
