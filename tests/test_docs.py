"""Every Python block in the manual runs. The blocks of a page share one namespace."""

import pytest
from scripts import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def python_in(markdown):
    """Return a page with all but its Python blanked, so that tracebacks keep its line numbers."""
    lines, indent = [], None
    for line in markdown.splitlines():
        if line.lstrip().startswith("```"):
            indent = line.index("`") if line.strip() == "```python" else None
            lines.append("")
        else:
            lines.append("" if indent is None else line[indent:])
    return "\n".join(lines)


def test_only_python_blocks_are_kept_on_their_own_lines():
    page = "Text\n```python\na = 1\n```\n```sh\nls\n```\n- Item\n  ```python\n  b = a\n  ```"
    assert python_in(page).split("\n") == ["", "", "a = 1", *[""] * 6, "b = a", ""]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path):
    script = tmp_path / f"{page.name}.py"  # such a name cannot shadow a module
    script.write_text(python_in(page.read_text(encoding="utf-8")), encoding="utf-8")
    run_script(script, folder=tmp_path)
