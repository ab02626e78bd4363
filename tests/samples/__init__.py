"""Sample calls of every op. Each module here adds its own to SAMPLES."""

import importlib
import pkgutil

from samples.record import SAMPLES

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"samples.{module.name}")

__all__ = ["SAMPLES"]
