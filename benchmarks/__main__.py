"""Time gradtape and its peers on whole workloads, and print the results as Markdown."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import report, suite
from benchmarks.engines import ENGINES
from benchmarks.tables import describe_machine, format_time
from benchmarks.workloads import CASES, SIZES

GROUPS = {
    "all": list(ENGINES),
    "peers": [name for name, variant in ENGINES.items() if variant.is_peer],
    "ours": [name for name, variant in ENGINES.items() if not variant.is_peer],
    "eager": [name for name, variant in ENGINES.items() if not variant.compiled],
}


def positive(text: str) -> float:
    """Parse a finite number above zero."""
    if not 0 < float(text) < float("inf"):
        raise ValueError(text)
    return float(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    workloads = list(dict.fromkeys(case.name for case in CASES))
    add(
        "-e",
        "--engines",
        nargs="+",
        choices=[*GROUPS, *ENGINES],
        help="default: all, or with --against, gradtape and gt.function",
    )
    add("-w", "--workloads", nargs="+", choices=workloads, default=workloads)
    add("-s", "--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--scale", type=positive, default=1, help="multiply every dimension, to try untuned sizes")
    add("--seconds", type=positive, default=0.2, help="how long to sample each time (default 0.2)")
    add(
        "--limit", type=positive, default=60, help="seconds for one engine on one case (default 60)"
    )
    add("--json", type=Path, metavar="FILE", help="also save the figures")
    add("--against", type=Path, metavar="FILE", help="take what is not run now from a saved file")
    arguments = parser.parse_args(argv)
    if arguments.against and not arguments.against.is_file():
        parser.error(f"--against: there is no file {arguments.against}; make one with --json")
    return arguments


def load_earlier(path: Path, scale: float) -> list[suite.Record]:
    """Return the records of a saved run, each marked with where it comes from."""
    saved = json.loads(path.read_text())
    if saved["scale"] != scale:
        sys.exit(f"--against: {path} was measured at --scale {saved['scale']}, not {scale}")
    return [{"earlier": f"a run on {saved['machine']}"} | record for record in saved["records"]]


def main(argv: list[str] | None = None) -> int:
    """Run the suite. The exit status is 1 if any engine's result disagrees with another's."""
    arguments = parse_arguments(argv)
    asked = arguments.engines or (["gradtape", "gt.function"] if arguments.against else ["all"])
    names = [name for name in ENGINES if any(name in GROUPS.get(word, [word]) for word in asked)]
    scaled = [case.scaled(arguments.scale) for case in CASES]
    cases = [
        case for case in scaled if case.name in arguments.workloads and case.size in arguments.sizes
    ]
    earlier = load_earlier(arguments.against, arguments.scale) if arguments.against else []
    # The file keeps what this run leaves out, so a long run can be taken in pieces.
    records = {(old["case"], old["engine"]): old for old in _of_cases(earlier, scaled)}
    machine, status = describe_machine(), 0

    for record in suite.run(cases, names, earlier, arguments.seconds, arguments.limit):
        records[record["case"], record["engine"]] = record
        outcome = record.get("status") or format_time(record["time"])
        print(f"{record['case']:<24} {record['engine']:<20} {outcome}", file=sys.stderr)
        status |= outcome == "disagrees"
        if arguments.json:  # after every figure, so that an interrupted run loses nothing
            kept = _of_cases(list(records.values()), scaled)
            saved = {"machine": machine, "scale": arguments.scale, "records": kept}
            arguments.json.parent.mkdir(parents=True, exist_ok=True)
            arguments.json.write_text(json.dumps(saved))

    print(f"{machine}\n\n{report.render(_of_cases(list(records.values()), cases))}")
    return status


def _of_cases(records, cases):
    return [record for case in cases for record in records if suite.is_of(record, case)]


if __name__ == "__main__":
    sys.exit(main())
