"""`tape.visualize`: the stepper as one HTML page, with nothing to fetch."""

import html
import json
from importlib import resources
from os import PathLike
from pathlib import Path
from string import Template

from gradtape.explain.steps import Steps
from gradtape.explain.story import Story

MOST_RECORDS = 1000


class Page:
    """A stepper page. `html` is its text, and a notebook shows it inline."""

    def __init__(self, text: str) -> None:
        self.html = text

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page to a file, for any browser to open."""
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and keys apart from the notebook's.
        return (
            f'<iframe sandbox="allow-scripts" allow="fullscreen" title="Gradient tape" '
            f'style="width: 100%; height: 680px; border: 0" srcdoc="{html.escape(self.html)}">'
            "</iframe>"
        )

    def __repr__(self) -> str:
        return "<stepper page: show it in a notebook, or call .save('tape.html') and open the file>"


def visualize(steps: Steps, path: str | PathLike[str] | None, part: range | slice | None) -> Page:
    """The page for a backward pass, or for the records in `part`."""
    records = steps.listing.records
    total = len(records)
    if isinstance(part, range):
        records = [record for record in records if record.number in part]
    elif isinstance(part, slice):
        records = sorted(records[part], key=lambda record: record.number)
    elif part is not None:
        raise TypeError(f"visualize got records={part!r}. Pass a range, such as range(0, 100).")
    if total and not records:
        raise ValueError(
            f"visualize got records={part!r}, which picks none. Choose from range(0, {total})."
        )
    if len(records) > MOST_RECORDS:
        raise ValueError(
            f"visualize got {len(records)} records, and a page holds {MOST_RECORDS} at most. Show "
            f"a part, such as the last 100 with records=range({total - 100}, {total}); its "
            "gradients are still those of the whole tape. print(tape) lists the numbers."
        )
    # With every < escaped, no name can end the script element that holds it.
    story = json.dumps(Story(steps, records).data, separators=(",", ":")).replace("<", "\\u003c")
    template = Template(_asset("page.html"))
    page = Page(
        template.substitute(style=_asset("page.css"), script=_asset("page.js"), story=story)
    )
    if path is not None:
        page.save(path)
    return page


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")
