"""The checker's answer: a verdict, and what there is to say about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gradtape.gradcheck.picture import Picture

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Failure:
    """One thing that is wrong with a gradient.

    `problem` says what was seen, `cause` names the likeliest mistake in a word or two, and
    `advice` says what to do about it. The other fields are None where they do not apply: a rule
    that overwrites its argument has no wrong element.
    """

    problem: str
    cause: str = "unknown"
    advice: str = ""
    input: str | None = None
    element: tuple[int, ...] | None = None
    analytic: float | None = None
    numeric: float | None = None
    error: float | None = None
    op: str | None = None
    location: str | None = None
    mode: str = "reverse"
    order: int = 1

    def __str__(self) -> str:
        lines = [self.problem]
        if self.analytic is not None and self.numeric is not None:
            lines.append(f"  analytic  {self.analytic: .10g}")
            lines.append(f"  numeric   {self.numeric: .10g} ± {self.error:.1e} (estimated error)")
        if self.advice:
            lines.append(f"  likely cause: {self.cause}. {self.advice}")
        if self.op is not None:
            called = f", called at {self.location}" if self.location else ""
            lines.append(f"  at fault: the rule of {self.op}{called}")
        if (self.mode, self.order) != ("reverse", 1):
            lines.append(f"  found in {self.mode} mode, at order {self.order}")
        return "\n".join(lines)


@dataclass(repr=False)
class Report:
    """The result of a gradient check. It is true if the check passed; print it to read it."""

    name: str
    failures: list[Failure] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    picture: Picture = field(default_factory=Picture)

    @property
    def verdict(self) -> Verdict:
        """`"pass"`, `"fail"`, or `"inconclusive"` where differences cannot tell."""
        return "fail" if self.failures else "inconclusive" if self.doubts else "pass"

    @property
    def reason(self) -> str:
        """Why the check did not pass, in one line; empty if it did."""
        return next(iter([failure.problem for failure in self.failures] + self.doubts), "")

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        lines = [f"Gradient check of {self.name}: {self.verdict}"]
        lines += [str(failure) for failure in self.failures]
        lines += [f"Cannot tell: {doubt}" for doubt in self.doubts]
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return self.picture.html(repr(self))


class GradientCheckError(AssertionError):
    """A gradient check did not pass. `report` holds the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
