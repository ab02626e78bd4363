"""The main suite's records as Markdown."""

from collections.abc import Callable
from statistics import geometric_mean

from benchmarks.engines import ENGINES, peers_of
from benchmarks.suite import Record
from benchmarks.tables import format_memory, format_ratio, format_time, markdown_table

Grid = dict[str, dict[str, Record]]  # by case, then by engine


def to_grid(records: list[Record]) -> Grid:
    """Group records by case and engine."""
    grid: Grid = {}
    for record in records:
        grid.setdefault(record["case"], {})[record["engine"]] = record
    return grid


def fastest_peer(row: dict[str, Record], name: str) -> Record | None:
    """Return the best result on one case among the peers of the engine `name`."""
    finished = [row[peer] for peer in peers_of(name) if "time" in row.get(peer, {})]
    return min(finished, key=lambda record: record["time"], default=None)


def speed_ups(grid: Grid, name: str) -> dict[str, float]:
    """Return the fastest peer's time over this engine's, for each case where both have one."""
    return {
        case: peer["time"] / row[name]["time"]
        for case, row in grid.items()
        if "time" in row.get(name, {}) and (peer := fastest_peer(row, name))
    }


def render(records: list[Record]) -> str:
    """Return every table, then the sizes and whatever went wrong."""
    grid = to_grid(records)
    names = [name for name in ENGINES if any(name in row for row in grid.values())]
    sections = {
        "Time of one step (median)": _figures(grid, names, "time", format_time),
        "First call": _figures(grid, names, "first_call", format_time),
        "Cost of warming up (tracing and compiling, whichever call does it)": _figures(
            grid, names, "warm_up_cost", format_time
        ),
        "Peak memory growth": _figures(grid, names, "memory", format_memory),
        "Sizes": _sizes(grid),
        "Notes": _notes(records),
        "Eager: speed over the fastest eager peer": _ratios(grid, names, compiled=False),
        "Compiled: speed over the fastest of all peers": _ratios(grid, names, compiled=True),
    }
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections.items() if body)


def _cell(record: Record | None, key: str, show: Callable[..., str]) -> str:
    if record is None:
        return "-"
    return (record.get("status") or show(record[key])) + _mark(record)


def _mark(record: Record) -> str:
    return ("†" if record.get("earlier") else "") + ("‡" if record.get("disturbed") else "")


def _figures(grid: Grid, names: list[str], key: str, show: Callable[..., str]) -> str:
    rows = [
        [case, *(_cell(row.get(name), key, show) for name in names)] for case, row in grid.items()
    ]
    return markdown_table(["workload", *names], rows)


def _ratios(grid: Grid, names: list[str], compiled: bool) -> str:
    ours = [n for n in names if not ENGINES[n].is_peer and ENGINES[n].compiled == compiled]
    ratios = {name: speed_ups(grid, name) for name in ours}
    if not any(ratios.values()):
        return ""
    rows = []
    for case, row in grid.items():
        peer = fastest_peer(row, ours[0])
        cells = [case, peer["engine"] if peer else "-", _cell(peer, "time", format_time)]
        for name in ours:
            record = row.get(name, {})
            cells.append(
                (record.get("status") or format_ratio(ratios[name].get(case))) + _mark(record)
            )
        rows.append(cells)
    for title, summarize in (("**geometric mean**", geometric_mean), ("**worst**", min)):
        figures = [summarize(ratios[name].values()) if ratios[name] else None for name in ours]
        rows.append([title, "", "", *map(format_ratio, figures)])
    rows.append(
        ["cases counted", "", "", *(f"{len(ratios[name])} of {len(grid)}" for name in ours)]
    )
    return markdown_table(["workload", "fastest peer", "its time", *ours], rows)


def _sizes(grid: Grid) -> str:
    lines = []
    for case, row in grid.items():
        dimensions = next(iter(row.values()))["dimensions"]
        lines.append(f"- {case}: " + ", ".join(f"{key} {n}" for key, n in dimensions.items()))
    return "\n".join(lines)


def _notes(records: list[Record]) -> str:
    affected: dict[str, list[str]] = {}
    for record in records:
        if "status" in record:
            note = f"{record['engine']}, {record['status']}: {record['detail']}"
        elif not (record["checked_against"] or ENGINES[record["engine"]].is_peer):
            note = f"{record['engine']} is unchecked, since no peer gave a result"
        else:
            continue
        affected.setdefault(note, []).append(record["case"])
    lines = [f"- {note} ({'; '.join(cases)})" for note, cases in affected.items()]
    for origin in sorted({record["earlier"] for record in records if record.get("earlier")}):
        lines.append(f"- † is not from this run, but from {origin}")
    if any(record.get("disturbed") for record in records):
        lines.append("- ‡ was timed while other programs ran, so do not trust it")
    return "\n".join(lines)
