"""The library's settings, as attributes of `gt.config`."""

from dataclasses import dataclass


@dataclass(slots=True)
class Config:
    """Settings for the whole process. None of them changes a result by more than rounding."""

    hot_tapes: bool = True  # compile the tapes, and the ops of layers, that keep repeating
    native: bool = True  # compile to machine code, if llvmlite is installed


settings = Config()
