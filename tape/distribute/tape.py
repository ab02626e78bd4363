"""`DistributedGradientTape`: each rank differentiates its own rows, and all get the average."""

from typing import Any, Self

from gradtape.distribute.collectives import averaged
from gradtape.gradient_tape import GradientTape, Unconnected
from gradtape.ops import nest
from gradtape.ops.op import Array


class DistributedGradientTape:
    """A `GradientTape` whose `gradient` is the mean over all ranks. Each rank must call it.

    Use it as a tape, with the same keywords, or wrap a tape that has recorded already. If the loss
    is a mean and `examples` is the number of this rank's examples, the result is the gradient of
    the joined batch, however unevenly that was cut. Other methods concern this rank alone.
    """

    def __init__(
        self, tape: GradientTape | None = None, *, examples: Array = None, **settings: bool
    ) -> None:
        if tape is not None and (settings or not isinstance(tape, GradientTape)):
            raise TypeError(
                f"DistributedGradientTape got a {type(tape).__name__} and the settings {settings}. "
                "Pass a GradientTape to wrap, or else settings by keyword, such as persistent=True."
            )
        self.local = GradientTape(**settings) if tape is None else tape
        self.examples = examples

    def __enter__(self) -> Self:
        self.local.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.local.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "local"), name)

    def __str__(self) -> str:
        return str(self.local)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Unconnected = "none",
    ) -> Any:
        """Like `GradientTape.gradient`. A source is unconnected only if it is so on every rank."""
        strict = unconnected_gradients == "raise"
        mode = "none" if strict else unconnected_gradients
        own = nest.flatten(self.local.gradient(target, sources, output_gradients, mode))
        leaves = nest.flatten(sources)
        gradients = averaged(own, leaves, self.examples)
        for gradient, source in zip(gradients, leaves, strict=True):
            if strict and gradient is None:
                why = self.local.why_none(target, source)
                raise ValueError(f"A source has no gradient on any rank. {why}")
        return nest.pack(sources, gradients)
