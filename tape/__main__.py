"""The command line: `python -m gradtape check my_ops.py`, and `python -m gradtape ops`."""

import argparse
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gradtape as gt
from gradtape.explain import text
from gradtape.gradcheck import check_gradient
from gradtape.ops.dispatch import apply
from gradtape.ops.op import OPS, Op


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="python -m gradtape")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("ops", help="list the ops, and whether each has a gradient rule")
    check = commands.add_parser("check", help="check the ops that a file registers with samples")
    check.add_argument("file", type=Path, help="a Python file; it is run, as if imported")
    check.add_argument("--order", type=int, choices=(1, 2, 3), default=1, help="highest derivative")
    check.add_argument("--forward", action="store_true", help="check forward mode too")
    options = parser.parse_args(argv)

    if options.command == "ops":
        _print_table([("op", "kind", "gradient"), *gt.list_ops()])
        return 0
    if not options.file.is_file():
        check.error(f"there is no file {options.file}")
    modes = ("reverse", "forward") if options.forward else ("reverse",)
    return _check_file(options.file, partial(check_gradient, order=options.order, modes=modes))


def _check_file(file: Path, check: Callable[..., Any]) -> int:
    known = set(OPS)
    sys.path.insert(0, str(file.resolve().parent))
    namespace = runpy.run_path(str(file), run_name=file.stem)
    # The function that `register_op` returned also takes lists of inputs, and names them.
    functions = {vars(x).get("op"): x for x in namespace.values() if inspect.isfunction(x)}

    rows, details = [("op", "sample", "verdict", "why")], []
    for op in [op for name, op in OPS.items() if name not in known]:
        samples = list(_samples(op))
        if not samples:
            rows.append((op.name, "-", "skipped", "it was registered without samples"))
        for number, (inputs, attrs) in enumerate(samples):
            function = functions.get(op) or partial(_apply, op)
            try:
                report = check(partial(function, **attrs), *inputs, raise_on_failure=False)
                report.name = f"{op.name}, sample {number}"
                verdict, detail = report.verdict, str(report)
                why = report.failures[0].cause if report.failures else report.reason
            except Exception as error:  # the other ops still deserve their check
                verdict, why, detail = "error", type(error).__name__, traceback.format_exc()
            rows.append((op.name, str(number), verdict, why))
            if verdict != "pass":
                details.append(detail)
    _print_table(rows)
    for detail in details:
        print(f"\n{detail}")
    if all(row[2] == "skipped" for row in rows[1:]):
        print(f"Nothing was checked: {file} has no register_op(..., samples=[x]).", file=sys.stderr)
        return 1
    return 1 if details else 0


def _apply(op: Op, *inputs: Any, **attrs: Any) -> Any:
    return apply(op, inputs, attrs)


def _samples(op: Op) -> Iterator[tuple[Sequence[Any], dict[str, Any]]]:
    """Yield each sample's inputs and attrs. A sample is one input, or a tuple of several."""
    given = [] if op.samples is None else op.samples
    for sample in [given] if isinstance(given, np.ndarray | gt.Tensor | float) else given:
        if not isinstance(sample, tuple):
            yield [sample], {}
        elif sample and isinstance(sample[-1], dict):
            yield sample[:-1], sample[-1]
        else:
            yield sample, {}


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    print(text.table(rows, align="<" * len(rows[0])))


if __name__ == "__main__":
    sys.exit(main())
