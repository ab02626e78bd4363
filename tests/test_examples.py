import re

from scripts import ROOT, run_script


def test_digits_reads_97_percent_of_held_out_images(tmp_path):
    result = run_script(ROOT / "examples" / "digits.py", folder=tmp_path)
    correct, total = map(int, re.search(r"\((\d+) of (\d+) images\)", result.stdout).groups())
    assert total >= 400
    assert correct / total >= 0.97
    assert "100%" in result.stderr  # the progress bar


def test_scipy_op_is_diagnosed_and_mended(tmp_path):
    output = run_script(ROOT / "examples" / "scipy_op.py", folder=tmp_path).stdout
    assert re.findall(r"check of misfit: (\w+)", output) == ["fail", "pass"]
    assert "likely cause: transposed" in output
    assert "the rule of SolveTridiagonal" in output
