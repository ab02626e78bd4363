"""The notebook runs, and the manual shows what its code really prints."""

import json
import re

from scripts import ROOT, run_script


def output_of(blocks, folder):
    script = folder / "fit.py"
    script.write_text("\n".join(blocks), encoding="utf-8")
    return run_script(script, folder=folder).stdout


def test_the_notebook_runs(tmp_path):
    notebook = json.loads((ROOT / "examples" / "backprop.ipynb").read_text(encoding="utf-8"))
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    output = output_of(cells, tmp_path)
    assert "End with ∇a = 24" in output  # the loss is a²b(b + 1)
    assert "The gradient rule of Sqrt made an infinity" in output


def test_the_manual_shows_real_output(tmp_path):
    def without_places(text):
        return re.sub(r'fit\.py:\d+|File ".*", line \d+', "", text)

    page = (ROOT / "docs" / "explain.md").read_text(encoding="utf-8")
    output = output_of(re.findall(r"```python\n(.*?)```", page, re.DOTALL), tmp_path)
    shown = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert shown
    for block in shown:
        assert without_places(block) in without_places(output)


def test_the_tutorial_points_at_files_and_names_that_exist():
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    for path in re.findall(r"\]\(\.\./(.*?)\)", page):
        assert (ROOT / path).is_file()
    rows = re.findall(r"\]\(\.\./(\S*)\) \| (`.*`) \|", page)
    assert rows
    for path, names in rows:
        source = (ROOT / path).read_text(encoding="utf-8")
        for name in re.findall(r"\w+", names):
            assert re.search(rf"(def|class) {name}\b", source), f"{path} has no {name}"
