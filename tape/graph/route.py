"""`Route`: the way that a call takes through users' bytecode.

A stand-in for a number hides from `isinstance(x, float)`, but not from `type(x)` or `hasattr`. Such
a test gives the same answer for every value. So if it could lead a graph astray in a later call, a
run on stand-ins parts from a run on the numbers in this one.
"""

import sys
from types import FrameType
from typing import Any


class Route:
    """A digest of the instructions that ran in some frames. The caller restores `sys.settrace`."""

    def __init__(self) -> None:
        self.digest = 0
        self.has_begun = False

    def begin(self) -> None:
        """Switch tracing on, without which no frame reports anything."""
        self.has_begun = True
        sys._getframe().f_trace_opcodes = True  # Python 3.12 must see this before `settrace`
        sys.settrace(lambda *_: None)

    def follow(self, frame: FrameType) -> None:
        """Take in what a frame runs from now on."""
        if self.has_begun:
            frame.f_trace, frame.f_trace_opcodes = self._on_step, True

    def _on_step(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "opcode":
            self.digest = hash((self.digest, frame.f_code.co_firstlineno, frame.f_lasti))
        return self._on_step
