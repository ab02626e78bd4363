"""The tape behind `GradientTape(debug=True)`."""

from collections.abc import Sequence

import numpy as np

from gradtape.explain.faults import backward_fault, forward_fault, is_finite
from gradtape.explain.names import line_of, users_frame
from gradtape.explain.notes import Call, Notes
from gradtape.explain.records import DEEP, Listing
from gradtape.explain.steps import Steps, observing
from gradtape.ops.listeners import Stack
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.tensor import Tensor, unwrap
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
        if not all(is_finite(self.notes.arrays.get(target)) for target in plan.targets):
            fault = forward_fault(Listing(self), plan)
        else:
            with observing(lambda sweep: None):  # a pass that is observed is never compiled
                gradients = super().backward(plan, seeds)
            if all(is_finite(unwrap(gradient)) for gradient in gradients):
                return gradients
            fault = backward_fault(Steps(Listing(self), plan, seeds))
        raise FloatingPointError(
            f"{fault.message if fault else 'A result is not finite.'}\n"
            "Keep the values within the op's domain, or leave those elements out with np.where. "
            "This tape's steps and visualize still work, and show the whole pass."
        )
