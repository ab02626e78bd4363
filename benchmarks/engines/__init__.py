"""The engines under test. Each library's module is imported only in that library's process."""

import importlib
from dataclasses import dataclass, field
from typing import Any

from benchmarks.engines.base import Engine


@dataclass(frozen=True)
class Variant:
    """One way to run a library: a column of the tables."""

    library: str
    compiled: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def module(self) -> str:
        """The module that adapts the library."""
        return f"{__name__}.{self.library}"

    @property
    def is_peer(self) -> bool:
        """Whether it is somebody else's."""
        return self.library != "gradtape"

    def load(self) -> Engine:
        """Import the library and return its engine."""
        return importlib.import_module(self.module).Adapter(self.compiled, **self.options)


# Peers come first, because the first result for a case is what the others are checked against.
ENGINES = {
    "torch": Variant("torch"),
    "tensorflow": Variant("tensorflow"),
    "autograd": Variant("autograd"),
    "jax.jit": Variant("jax", compiled=True),
    "tf.function": Variant("tensorflow", compiled=True),
    "tf.function-xla": Variant("tensorflow", compiled=True, options={"xla": True}),
    "torch.compile": Variant("torch", compiled=True),
    "gradtape": Variant("gradtape"),
    "gradtape-no-llvm": Variant("gradtape", options={"llvm": False}),
    "gradtape-no-hot": Variant("gradtape", options={"hot_tapes": False}),
    "gt.function": Variant("gradtape", compiled=True),
    "gt.function-no-llvm": Variant("gradtape", compiled=True, options={"llvm": False}),
}


def peers_of(name: str) -> list[str]:
    """Return whom an engine must beat: the eager peers, or every peer if it is compiled."""
    compiled = ENGINES[name].compiled
    return [
        key for key, peer in ENGINES.items() if peer.is_peer and (compiled or not peer.compiled)
    ]
