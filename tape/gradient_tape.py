"""`GradientTape`: the tape as people use it, with nests, checks and a life cycle."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from gradtape.graph.hot import hot_tapes, may_be_hot
from gradtape.leaves import seed_leaves, tensor_leaves
from gradtape.ops import nest, placement
from gradtape.ops.deferred import Deferred
from gradtape.ops.interrupts import unwinding
from gradtape.ops.listeners import OPEN, current, using
from gradtape.ops.placement import LEASES
from gradtape.ops.shapes import moveaxis
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.values import zeros
from gradtape.ops.variable import Variable
from gradtape.plan import seeds_for
from gradtape.settings import settings
from gradtape.tape import Tape
from gradtape.transforms import repeated
from gradtape.why_none import Wiring

if TYPE_CHECKING:
    from gradtape.explain import Listing, Page, Record, Steps

Unconnected: TypeAlias = Literal["none", "zero", "raise"]


class GradientTape:
    """Records the ops in a `with` block, and gives gradients of their results.

    Trainable variables are watched as they are read, unless `watch_accessed_variables` is false;
    other tensors need `watch`. A tape serves one `gradient` call, unless it is `persistent`.
    With `debug`, it keeps every value, name and source line, and `gradient` raises
    FloatingPointError, naming the op where it began, if a NaN or infinity reaches a result.
    """

    def __init__(
        self, persistent: bool = False, watch_accessed_variables: bool = True, debug: bool = False
    ) -> None:
        self.persistent, self.debug = persistent, debug
        if debug:
            from gradtape.explain import DebugTape
        self._inside = self._was_entered = False
        self._remains: Callable[[], Wiring] | None = None  # set once the tape is used up
        self._used_up_by = ""
        self._site: Any = None  # names the code that enters the tape
        self._recorder = (DebugTape if debug else Tape)(watch_accessed_variables)

    @property
    def _tape(self) -> Tape:
        """The inner tape, with any ops recorded that a hot loop has put off."""
        if deferral := self._recorder.deferral:
            deferral.catch_up()
        return self._recorder

    def __enter__(self) -> Self:
        if self._inside:
            raise ValueError("This GradientTape is recording already. Nest a second tape instead.")
        self._check_not_used_up("Entering")
        tape, deferral = self._tape, current().deferral
        if not OPEN and settings.hot_tapes and not self.persistent:
            if not self._site:
                caller = sys._getframe(1)
                self._site = caller.f_code.co_filename, caller.f_code.co_firstlineno, caller.f_lasti
            if site := hot_tapes.sites.get(self._site):
                deferral = _deferral_module().begin(site, tape)
        tape.open()
        self._inside = self._was_entered = True
        if deferral and not self.debug:
            deferral.join(tape)
        return self

    def __exit__(self, *exception: object) -> None:
        self._inside, tape = False, self._recorder
        tape.close()
        if deferral := tape.deferral:
            deferral.note_listeners()

    def __del__(self) -> None:
        # Recorded tensors refer to the inner tape, and may outlive this one.
        if tape := getattr(self, "_recorder", None):
            tape.close()  # Ctrl-C may have kept `__exit__` from doing so
            if deferral := tape.deferral:
                deferral.abandon(tape)
            elif tape.producers:
                tape.clear()

    def watch(self, tensors: Any) -> None:
        """Track a tensor, a variable or a nest of them from now on. Earlier ops do not count."""
        self._check_not_used_up("watch")
        tape = self._recorder
        for tensor in tensor_leaves(tensors, "watch", "tensors", trainable=True):
            if deferral := tape.deferral:
                deferral.watch(tape, tensor)
            else:
                tape.watch(tensor)

    def watched_variables(self) -> tuple[Variable, ...]:
        """The variables that the tape has watched, in the order in which they were created."""
        variables = (self._remains() if self._remains else self._recorder).variables
        return tuple(sorted(variables, key=lambda variable: variable.serial))

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Pause this tape for a block. Other tapes carry on."""
        if not self._inside:
            error = ValueError if self._was_entered else RuntimeError
            raise error(
                "stop_recording was called outside the tape's `with` block. Move it inside."
            )
        was_active = self._recorder.active
        try:
            self._set_recording(False)
            yield
        finally:
            self._set_recording(was_active and self._inside and not self._remains)

    def _set_recording(self, is_recording: bool) -> None:
        tape = self._recorder
        if deferral := tape.deferral:
            deferral.set_recording(tape, is_recording)
        else:
            tape.active = is_recording

    def reset(self) -> None:
        """Drop the record and all watches. Inside the block, recording goes on."""
        self._tape.clear()
        if self._remains:
            self._remains, self._tape.active = None, self._inside

    def release(self) -> None:
        """Free the saved values of a persistent tape now. It gives no gradients after this."""
        tape = self._tape
        if not self._remains:
            self._use_up("")
        if self.debug:
            tape.clear()

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Unconnected = "none",
    ) -> Any:
        """The gradient of the sum of all targets' elements, in a nest like `sources`.

        `output_gradients`, a nest like `target`, weights those elements. A source with no path to
        the target gets None, zeros or an error that says why, by `unconnected_gradients`.
        """
        targets, leaves = self._checked("gradient", target, sources, unconnected_gradients)
        seeds = [] if output_gradients is None else seed_leaves(target, targets, output_gradients)
        gradients = self._spend(_gradients, targets, leaves, seeds, self._site)
        for i, gradient in enumerate(gradients):
            if gradient is None:
                gradients[i] = self._unconnected(targets, leaves[i], (), unconnected_gradients)
        if LEASES:
            gradients = list(map(placement.placer.beside, gradients, leaves))
        return nest.pack(sources, gradients)

    def jacobian(
        self, target: Any, sources: Any, unconnected_gradients: Unconnected = "none"
    ) -> Any:
        """Every derivative of the target: for each source, shape `target.shape + source.shape`.

        For a nest of targets, the result is that nest of nests like `sources`.
        """
        from gradtape.transforms.tape_jacobian import jacobians

        targets, leaves = self._checked("jacobian", target, sources, unconnected_gradients)
        self._check_finite(targets, leaves)
        rows = self._spend(jacobians, targets, leaves)
        for y, blocks in zip(targets, rows, strict=True):
            for i, block in enumerate(blocks):
                if block is None:
                    blocks[i] = self._unconnected([y], leaves[i], y.shape, unconnected_gradients)
        return nest.pack(target, [nest.pack(sources, blocks) for blocks in rows])

    def batch_jacobian(
        self, target: Tensor, source: Tensor, unconnected_gradients: Unconnected = "none"
    ) -> Tensor | None:
        """The Jacobian of each example: shapes `(B, *T)` and `(B, *S)` give `(B, *T, *S)`.

        It raises if a row of the target depends on another row of the source.
        """
        from gradtape.transforms.tape_jacobian import batch_jacobian

        self._checked("batch_jacobian", target, source, unconnected_gradients)
        shapes: list[Any] = [getattr(x, "shape", ()) for x in (target, source)]
        if not all(shapes) or shapes[0][0] != shapes[1][0]:
            raise ValueError(
                f"batch_jacobian got the shapes {shapes[0]} and {shapes[1]}. It needs one target "
                "and one source whose first axes are equally long; otherwise use jacobian."
            )
        self._check_finite([target], [source])
        result = self._spend(batch_jacobian, target, source)
        if result is None:
            result = self._unconnected([target], source, target.shape[1:], unconnected_gradients)
        # So far the examples lie along the source's first axis.
        return result if result is None else moveaxis(result, target.ndim - 1, 0)

    def _second_order(
        self, work: Any, target: Tensor, sources: list[Tensor], directions: list[Tensor]
    ) -> list[Tensor | None]:
        """For `hessian` and `hvp`: a function from `second_order`, run on this tape."""
        self._check_finite([target], sources)
        entries = sum([x.size for x in sources]) ** (1 if directions else 2)
        return self._spend(repeated.carry_out, [target], sources, directions, work, entries)  # type: ignore[no-any-return]

    def why_none(self, target: Any, source: Tensor) -> str | None:
        """Where the path from a source to a target broke, or None if it is whole."""
        targets = tensor_leaves(target, "why_none", "target")
        if not isinstance(source, Tensor):
            raise TypeError(
                f"why_none got a {type(source).__name__} as source. Ask about one source at a "
                "time, a tensor or a variable."
            )
        return (self._remains() if self._remains else Wiring(self._tape)).why_none(targets, source)

    # Ways to look at the tape. None uses it up, and `gradtape.explain` loads on first use.

    @property
    def operations(self) -> "list[Record]":
        """The records, numbered in the order in which they ran, with names for their values."""
        return self._listing("operations").records

    def __str__(self) -> str:
        if self._is_emptied():
            return "GradientTape, used up. Print it before `gradient`, or pass debug=True."
        return str(self._listing("print"))

    def steps(self, target: Any, sources: Any, output_gradients: Any = None) -> "Steps":
        """An iterator over the backward pass of `gradient`, with one step for each record."""
        return self._steps("steps", target, sources, output_gradients)

    def visualize(
        self,
        target: Any,
        sources: Any,
        path: str | PathLike[str] | None = None,
        *,
        output_gradients: Any = None,
        records: range | slice | None = None,
    ) -> "Page":
        """A self-contained web page that steps through both passes. Notebooks show it inline.

        It is also written to `path`, if given. `records` picks part of a long tape, by number.
        """
        from gradtape.explain import visualize

        return visualize(self._steps("visualize", target, sources, output_gradients), path, records)

    def to_dot(self) -> str:
        """The recorded graph in Graphviz's DOT language."""
        from gradtape.explain import to_dot

        return to_dot(self._listing("to_dot"))

    def to_mermaid(self) -> str:
        """The recorded graph as a Mermaid flowchart."""
        from gradtape.explain import to_mermaid

        return to_mermaid(self._listing("to_mermaid"))

    def _listing(self, call: str, known: Sequence[Tensor] = ()) -> "Listing":
        from gradtape.explain import Listing

        if self._is_emptied():
            self._check_not_used_up(call)
        return Listing(self._tape, known)

    def _steps(self, call: str, target: Any, sources: Any, output_gradients: Any) -> "Steps":
        from gradtape.explain import Steps

        targets, leaves = self._checked(call, target, sources, "none", only_looks=True)
        seeds = seed_leaves(target, targets, output_gradients)
        listing = self._listing(call, targets + leaves)
        return Steps(listing, self._tape.plan(targets, leaves), seeds, sources)

    def _check_finite(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """For a debug tape: a NaN or infinity anywhere in a Jacobian shows in the gradient too."""
        if self.debug:
            with using(current().undifferentiated()):
                self._tape.compute_gradient(targets, sources)

    def _is_emptied(self) -> bool:
        return self._remains is not None and not (self.debug and self._tape.producers)

    def _checked(
        self,
        call: str,
        target: Any,
        sources: Any,
        unconnected: Unconnected,
        only_looks: bool = False,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The targets and sources as lists. A bad call fails here, and leaves the tape usable."""
        if self._remains and (not only_looks or self._is_emptied()):
            self._check_not_used_up(call)
        if not self._was_entered:
            raise RuntimeError(
                f"{call} was called on a tape that never recorded. Compute the target inside "
                "`with gt.GradientTape() as tape:`."
            )
        if unconnected not in ("none", "zero", "raise"):
            raise ValueError(
                f"{call} got unconnected_gradients={unconnected!r}. Use 'none', 'zero' or 'raise'."
            )
        targets = tensor_leaves(target, call, "target", trainable=True)
        leaves = tensor_leaves(sources, call, "sources", trainable=True)
        tape = self._recorder if call == "gradient" else self._tape
        if (deferral := tape.deferral) and Deferred in map(type, leaves):
            deferral.vouch_for(tape, leaves)
        for i, source in enumerate(leaves):
            if isinstance(source, Variable) or (type(source) is Deferred and tape.deferral):
                continue
            if not tape.tracks(source):
                where = nest.paths(sources, "sources")[i]
                raise ValueError(f"{call} cannot use {where}. {self.why_none(target, source)}")
        return targets, leaves

    @unwinding
    def _spend(self, backward: Callable[..., Any], *arguments: Any) -> Any:
        """Run a backward pass. A tape that is not persistent stops before it, and ends after."""
        if LEASES:  # the first two arguments are the targets and the sources
            backward = partial(placement.placer.sweep, backward, nest.flatten(arguments[:2]))
        tape = self._recorder if backward is _gradients else self._tape
        if self.persistent:
            return backward(tape, *arguments)
        tape.active = False
        try:
            return backward(tape, *arguments)
        finally:
            self._use_up(" inside its block, which ended the recording" if self._inside else "")

    def _use_up(self, cause: str) -> None:
        tape = self._recorder
        tape.active, self._used_up_by = False, cause
        if deferral := tape.deferral:
            self._remains = partial(deferral.wiring_of, tape)
            deferral.retire(tape)
            return
        wiring = Wiring(tape)
        self._remains = lambda: wiring
        if not self.debug:  # a debug tape can still be looked at
            tape.clear()

    def _check_not_used_up(self, call: str) -> None:
        if not self._remains:
            return
        if self.persistent:
            raise RuntimeError(f"{call}: this tape was released. Record on a new one.")
        raise RuntimeError(
            f"{call}: this tape is used up, since it gave a gradient already{self._used_up_by}. "
            "Use GradientTape(persistent=True) for several calls, or record on a new tape."
        )

    def _unconnected(
        self, targets: list[Tensor], source: Tensor, leading: tuple[int, ...], mode: Unconnected
    ) -> Tensor | None:
        if mode == "raise":
            raise ValueError(f"A source has no gradient. {self.why_none(targets, source)}")
        return wrap(zeros(leading + source.shape, source.dtype)) if mode == "zero" else None


@cache
def _deferral_module() -> Any:
    return import_module("gradtape.graph.deferral")  # only a hot loop needs the compiler


def _gradients(
    tape: Tape, targets: list[Tensor], sources: list[Tensor], given: list[Tensor], site: Any
) -> list[Tensor | None]:
    if deferral := tape.deferral:
        compute = partial(_computed_gradients, tape, targets, sources, given, site)
        return deferral.gradients(tape, targets, sources, given, compute)  # type: ignore[no-any-return]
    return _computed_gradients(tape, targets, sources, given, site)


def _computed_gradients(
    tape: Tape, targets: list[Tensor], sources: list[Tensor], given: list[Tensor], site: Any
) -> list[Tensor | None]:
    seeds = given or seeds_for(targets, None)
    if settings.hot_tapes and may_be_hot(tape):
        return hot_tapes.gradients(tape, targets, sources, seeds, bool(given), site=site)
    if not given and (found := repeated.per_example_gradients(tape, targets, sources, seeds)):
        return found
    return tape.backward(tape.plan(targets, sources), seeds)
