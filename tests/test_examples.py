import re

from scripts import ROOT, run_script


def test_digits_reads_97_percent_of_held_out_images(tmp_path):
    result = run_script(ROOT / "examples" / "digits.py", folder=tmp_path)
    correct, total = map(int, re.search(r"\((\d+) of (\d+) images\)", result.stdout).groups())
    assert total >= 400
    assert correct / total >= 0.97
    assert "100%" in result.stderr  # the progress bar
