"""Saving and resuming a training run, in one `.npz` file with no pickle.

Each entry's name is a keyword of `save`, followed by a path: `model.layers.0.kernel`,
`optimizer.step`, `optimizer.slots.model.layers.0.kernel.mean`.
"""

import contextlib
import copy
import io
import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gradtape import random
from gradtape.nn.module import Module, find, is_module, matched
from gradtape.ops import nest
from gradtape.ops.buffers import LARGE
from gradtape.ops.op import Shape
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.variable import Variable, assign_together, holding, locks_of
from gradtape.optim.optimizers import Optimizer

VERSION = 1
_VERSION_ENTRY = "gradtape-format"

Entries: TypeAlias = dict[str, Any]


class _Run:
    """Everything that was passed to `save` or `load`, by name."""

    def __init__(self, things: dict[str, Any], call: str) -> None:
        self.skipped = {name for name, thing in things.items() if thing is None}
        # Sorted, so that a shared variable's name does not depend on the order of the keywords.
        things = {name: things[name] for name in sorted(things.keys() - self.skipped)}
        if "random" in things or not things:
            raise TypeError(
                f"{call} got the keywords {list(things)}. Name what the checkpoint holds, as in "
                f'{call}(path, model=model); the name "random" is taken by gt.random\'s state.'
            )
        for path, leaf in zip(*_leaves(things), strict=True):
            if not isinstance(leaf, Module | Optimizer | Variable | np.random.Generator):
                raise TypeError(
                    f"{call} got a {type(leaf).__name__} as {path}. Give modules, optimisers, "
                    "NumPy generators and variables; keep a number or array in a gt.Variable."
                )
        self.variables: dict[str, Variable] = find(Variable, things)
        self.optimizers: dict[str, Optimizer] = find(Optimizer, things)
        self.generators: dict[str, np.random.Generator] = find(np.random.Generator, things)
        for name, optimizer in self.optimizers.items():
            self.variables[f"{name}.step"] = optimizer.step
            rate = optimizer.learning_rate
            if isinstance(rate, Variable) and rate not in set(self.variables.values()):
                self.variables[f"{name}.learning_rate"] = rate


def _leaves(things: dict[str, Any]) -> tuple[list[str], list[Any]]:
    paths = [path for name, x in things.items() for path in nest.paths(x, name, is_module)]
    return paths, nest.flatten(list(things.values()), is_module)


def _has_plain_rate(optimizer: Optimizer) -> bool:
    return not (callable(optimizer.learning_rate) or isinstance(optimizer.learning_rate, Variable))


def save(path: str | os.PathLike[str], /, **things: Any) -> None:
    """Write modules, optimisers, variables and NumPy generators, or nests of them, to a file.

    The state of `gt.random` goes in too. If writing fails or is killed, the old file stays whole.
    """
    run = _Run(things, "gt.save")
    entries: Entries = dict(run.variables)
    if "random" not in run.skipped:
        entries["random"] = random.get_state()
    for name, generator in run.generators.items():
        entries[name] = json.dumps(generator.bit_generator.state, default=np.ndarray.tolist)
    names = {variable: name for name, variable in run.variables.items()}
    for name, optimizer in run.optimizers.items():
        entries[f"{name}.kind"] = type(optimizer).__name__
        if _has_plain_rate(optimizer):  # users lower it by hand
            entries[f"{name}.learning_rate"] = optimizer.learning_rate
        for variable, slots in optimizer.slots.items():
            if variable not in names:
                raise ValueError(
                    f"gt.save got {name}, which trains a variable that was not passed (name "
                    f"{variable.name!r}, shape {variable.shape}). Pass it or its module too."
                )
            entries |= {f"{name}.slots.{names[variable]}.{key}": slots[key] for key in slots}
    # Last, since damage to a ZIP file's directory can hide its later entries without any error.
    entries[_VERSION_ENTRY] = VERSION
    # All at one moment, since another thread may go on training while the file is written.
    variables = {name: x for name, x in entries.items() if isinstance(x, Variable)}
    snapshots = ((name, x._read()) for name, x in variables.items())
    holding(locks_of(variables.values()), entries.update, snapshots)
    _write(Path(path).resolve(), entries)


def _as_array(value: Any) -> Any:
    # Not a copy, as .numpy() would make.
    return value._exit("gt.save", "explicit") if isinstance(value, Tensor) else np.asarray(value)


def _write(path: Path, entries: Entries) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.unfinished")
    try:
        with draft.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, draft)
            # Not np.savez, for which some names, such as "file", are its own parameters.
            with zipfile.ZipFile(file, "w") as archive:
                for name, value in entries.items():
                    array = _as_array(value)
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@lru_cache(maxsize=256)  # parsing is slow, and most of a model's headers are alike
def _parsed(header: bytes) -> tuple[Shape, bool, np.dtype[Any]]:
    stream, formats = io.BytesIO(header), np.lib.format
    is_short = formats.read_magic(stream) == (1, 0)
    return (formats.read_array_header_1_0 if is_short else formats.read_array_header_2_0)(stream)


def _entry(archive: zipfile.ZipFile, name: str) -> Any:
    """One value, made from the bytes that the file has, whatever size its header claims."""
    content = archive.read(f"{name}.npy")  # which also tests the checksum
    width = 2 if content[6] == 1 else 4  # of the header's length, which follows the version
    start = 8 + width + int.from_bytes(content[8 : 8 + width], "little")
    shape, is_fortran, dtype = _parsed(content[:start])
    if math.prod(shape) * max(dtype.itemsize, 1) > len(content) - start:
        raise ValueError(f"{name} claims the shape {shape}, but holds less")
    # Unlike np.ndarray, frombuffer refuses a dtype that holds objects.
    values = np.frombuffer(content, dtype, math.prod(shape), start)
    values = values.reshape(shape, order="F" if is_fortran else "C")
    is_ready = dtype.kind == "f" and dtype.isnative and values.flags.aligned and not is_fortran
    return wrap(values) if is_ready and values.nbytes >= LARGE else values  # a tensor needs no copy


def _read(path: str | os.PathLike[str], skipped: set[str]) -> Entries:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                names = [name.removesuffix(".npy") for name in archive.namelist()]
                names = [name for name in names if name.partition(".")[0] not in skipped]
                entries = {name: _entry(archive, name) for name in names}
        except MemoryError:
            raise
        except Exception as error:  # damage shows as any of a dozen errors
            raise ValueError(
                f"gt.load could not read {path}: it is truncated, damaged or no checkpoint "
                f"({error}). Nothing was changed; try an earlier checkpoint."
            ) from error
    if _VERSION_ENTRY not in entries:
        raise ValueError(
            f"gt.load got {path}, which gt.save did not write, or which is damaged. For a plain "
            "file of arrays, use model.load_state(np.load(path))."
        )
    if (version := entries.pop(_VERSION_ENTRY).tolist()) != VERSION:
        raise ValueError(
            f"gt.load got {path} in format {version}, but reads format {VERSION}. Upgrade gradtape."
        )
    return entries


def load(path: str | os.PathLike[str], /, **things: Any) -> None:
    """Restore, in place, what `save` wrote under the same keywords. On any error, nothing changes.

    To leave a part of the file out, pass None for it: `optimizer=None`, or `random=None` to keep
    the state of `gt.random`.
    """
    run = _Run(things, "gt.load")
    entries = _read(path, run.skipped)
    call = f"gt.load, reading {path},"
    if unasked := sorted({name.partition(".")[0] for name in entries} - {"random", *things}):
        raise ValueError(
            f"{call} found {', '.join(unasked)}, which the call does not name. Pass each, or leave "
            f"it out with {unasked[0]}=None."
        )

    # For each entry, an example of its shape and dtype, and the function that takes its value.
    wanted: Entries = {}
    setters: dict[str, Callable[[Any], Any]] = {}
    new_values: dict[Variable, Any] = {}
    if "random" in entries:  # first, as the only setter that may yet refuse its value
        wanted["random"], setters["random"] = random.get_state(), random.set_state
    for name, variable in run.variables.items():
        wanted[name], setters[name] = variable, partial(new_values.__setitem__, variable)
    for name, optimizer in run.optimizers.items():
        for entry, like, setter in _optimizer_entries(
            name, optimizer, run, entries, new_values, call
        ):
            wanted[entry], setters[entry] = like, setter
    states = {
        each: _generator_state(name, each, entries, call) for name, each in run.generators.items()
    }
    values = matched(entries, wanted, call)

    entries.clear()  # so that each array is freed as soon as it is done with
    with _undone_on_failure(run):
        for name, setter in setters.items():
            setter(values.pop(name))
        for generator, state in states.items():
            generator.bit_generator.state = state
        assign_together(new_values, ((x, new_values.pop(x)) for x in list(new_values)))


@contextlib.contextmanager
def _undone_on_failure(run: _Run) -> Iterator[None]:
    """Put back what is not held in variables, unless the variables have been loaded."""
    keys, ids = random.get_state(), [each.id for each in run.variables.values()]
    rates = {each: each.learning_rate for each in run.optimizers.values()}
    states = {each: each.bit_generator.state for each in run.generators.values()}
    try:
        yield
    except BaseException:
        if ids == [each.id for each in run.variables.values()]:
            random.set_state(keys)
            for optimizer, rate in rates.items():
                optimizer.learning_rate = rate
            for generator, state in states.items():
                generator.bit_generator.state = state
        raise


def _optimizer_entries(
    name: str,
    optimizer: Optimizer,
    run: _Run,
    entries: Entries,
    new_values: dict[Variable, Any],
    call: str,
) -> list[tuple[str, Any, Callable[[Any], Any]]]:
    kind = type(optimizer).__name__
    if (saved := str(entries.pop(f"{name}.kind", "no optimiser"))) != kind:
        raise ValueError(f"{call} found {saved} as {name}, but got {kind}. Pass the same kind.")

    def set_rate(value: Any) -> None:
        optimizer.learning_rate = value.item()

    def set_slot(variable: Variable, slot: str, value: Any) -> None:
        new_values[optimizer.slots_of(variable)[slot]] = value

    found: list[tuple[str, Any, Callable[[Any], Any]]] = []
    if _has_plain_rate(optimizer):
        rate = np.asarray(entries.get(f"{name}.learning_rate", 0))
        if rate.dtype.kind in "if" and not np.all(rate >= 0):
            raise ValueError(f"{call} found the learning rate {rate}. Try an earlier checkpoint.")
        found.append((f"{name}.learning_rate", np.float64(0), set_rate))
    for path, variable in run.variables.items():
        first = optimizer.first_slots(variable)
        names = {slot: f"{name}.slots.{path}.{slot}" for slot in first}
        if entries.keys().isdisjoint(names.values()):
            if variable not in optimizer.slots:
                continue
            # The file is from before this variable's first update, so its slots start afresh.
            entries |= {names[slot]: first[slot] for slot in first}
        found += [(names[slot], first[slot], partial(set_slot, variable, slot)) for slot in first]
    return found


def _generator_state(name: str, generator: np.random.Generator, entries: Entries, call: str) -> Any:
    trial = copy.deepcopy(generator.bit_generator)
    try:
        trial.state = json.loads(str(entries.pop(name)))
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{call} found no state of a {type(trial).__name__} generator as {name}. Pass the same "
            "kind of generator as was saved."
        ) from error
    return trial.state
