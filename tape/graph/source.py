"""`Source`: a function that is written for one step, so that it needs no loops and no look-ups."""

from collections.abc import Callable
from typing import Any


class Source:
    """Collects the lines of a function. Objects get numbered names, so no user's text is code."""

    def __init__(self, parameters: str = "") -> None:
        self._lines = [f"def generated({parameters}):"]
        self._namespace: dict[str, Any] = {}

    def name(self, thing: Any) -> str:
        """What the lines may call an object."""
        name = f"_{id(thing):x}"
        self._namespace[name] = thing
        return name

    def add(self, line: str, *things: Any) -> None:
        """Add a line, in which each {} stands for one of these objects."""
        self._lines.append(f"    {line.format(*map(self.name, things)) if things else line}")

    def function(self) -> Callable[..., Any]:
        """The lines, compiled."""
        exec(compile("\n".join(self._lines), "<gradtape step>", "exec"), self._namespace)
        return self._namespace.pop("generated")  # type: ignore[no-any-return]
