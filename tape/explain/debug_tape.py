"""The tape behind `GradientTape(debug=True)`."""

from collections.abc import Sequence

import numpy as np

from gradtape.discarded import found_nan
from gradtape.explain.faults import backward_fault, forward_fault
from gradtape.explain.names import line_of, users_frame
from gradtape.explain.notes import Call, Notes
from gradtape.explain.records import DEEP, Listing
from gradtape.explain.steps import Steps, is_batched
from gradtape.ops.listeners import Stack, current, using
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.tensor import Tensor, unwrap, wrap
from gradtape.plan import Plan
from gradtape.tape import Tape


class DebugTape(Tape):
    """Keeps every record, value, name and source line, and refuses results that are not finite."""

    passive = False  # so that every op comes through `handle`

    def clear(self) -> None:
        super().clear()
        self.notes = Notes()

    def delete_trace(self, tensor_id: int) -> None:
        """Free nothing: a branch that leads nowhere is worth seeing too."""

    def open(self) -> None:
        super().open()
        self.notes.look_around(self, users_frame(), DEEP)

    def close(self) -> None:
        super().close()
        self.notes.look_around(self, users_frame(), 0)

    def watch(self, tensor: Tensor) -> None:
        super().watch(tensor)
        self.notes.arrays[tensor.id] = tensor._value

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        outputs = super().handle(op, inputs, attrs, outer)
        if op.name == "StopGradient" and self.should_record(inputs):
            self.notes.stopped[outputs[0].id] = inputs[0].id
        elif any(map(self.tracks, outputs)):
            # By now the results of earlier lines have been assigned, so they have names.
            frame = users_frame()
            plain_names = self.notes.look_around(self, frame, 0)
            self.notes.arrays.update({output.id: output._value for output in outputs})
            self.notes.calls[outputs[0].id] = Call(
                line_of(frame),
                tuple(x.copy() if isinstance(x, np.ndarray) else unwrap(x) for x in inputs),
                tuple(plain_names.get(id(x)) for x in inputs),
            )
        return outputs

    def backward(self, plan: Plan, seeds: Sequence[Tensor]) -> list[Tensor | None]:
        """Sweep as usual, but raise if a target or a gradient holds a NaN or an infinity."""
        known = self.notes.arrays
        targets = [wrap(known[each], each) for each in plan.targets if each in known]
        if _any_not_finite(targets):
            raise FloatingPointError(self._origin(plan, seeds, targets))
        gradients = super().backward(plan, seeds)
        found = [gradient for gradient in gradients if gradient is not None]
        if _any_not_finite(found):
            raise FloatingPointError(self._origin(plan, seeds, found))
        return gradients

    def _origin(self, plan: Plan, seeds: Sequence[Tensor], results: list[Tensor]) -> str:
        fault = None
        is_plain = all(isinstance(x._value, np.ndarray | np.generic) for x in results)
        if is_plain and not is_batched(plan, seeds):
            listing = Listing(self)
            fault = forward_fault(listing, plan) or backward_fault(Steps(listing, plan, seeds))
        if fault is None:
            return (
                "A target or gradient under vmap or on a device holds a NaN or an infinity. Run "
                "the examples one by one, on ordinary tensors, to see where it began."
            )
        return (
            f"{fault.message}\n"
            "Keep the values within the op's domain, or leave those elements out with np.where. "
            "This tape's steps and visualize still work, and show the whole pass."
        )


def _any_not_finite(tensors: list[Tensor]) -> bool:
    """Asked through ops, so that `vmap` asks of every example and a graph asks on every call."""
    with using(current().undifferentiated()), np.errstate(all="ignore"):
        return found_nan([x * 0 for x in tensors])  # inf * 0 is NaN
