"""`python -m gradtape`."""

import subprocess
import sys

import pytest
from scripts import ROOT

from gradtape.__main__ import main

OPS = """
import numpy as np
import gradtape as gt

X = np.linspace(-2, 2, 5)

@gt.register_op("{0}Power", samples=[X, (X, {{"n": 2}})])
def power(x, *, n=3):
    return x**n

@gt.register_gradient("{0}Power")
def power_gradient(op, grad):
    n = op.attrs.get("n", 3)
    return {1} * grad * n * op.inputs[0] ** (n - 1)

gt.register_op("{0}Product", np.multiply, samples=[(X, X + 1)])
gt.register_gradient("{0}Product")(lambda op, g: (g * op.inputs[1], g * op.inputs[0]))
gt.register_op("{0}Untried", np.sin)

if __name__ == "__main__":
    raise SystemExit("this is not run")
"""


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(source, *options):
        (tmp_path / "my ops.py").write_text(source)
        status = main(["check", str(tmp_path / "my ops.py"), *options])
        printed = capsys.readouterr()
        return status, [line.split() for line in (printed.out + printed.err).splitlines()]

    return run


def test_right_rules_pass(check):
    status, lines = check(OPS.format("Right", 1), "--order", "2")
    assert status == 0
    assert [line[:3] for line in lines[1:]] == [
        ["RightPower", "0", "pass"],
        ["RightPower", "1", "pass"],
        ["RightProduct", "0", "pass"],
        ["RightUntried", "-", "skipped"],
    ]


def test_a_wrong_rule_fails_and_is_explained(check):
    status, lines = check(OPS.format("Wrong", -1))
    assert status == 1
    assert ["WrongPower", "0", "fail", "sign"] in lines
    assert ["WrongProduct", "0", "pass"] in lines
    assert any(line[:1] == ["numeric"] for line in lines)


def test_a_sample_that_the_op_refuses_is_an_error(check):
    status, lines = check(
        "import gradtape\ngradtape.register_op('Refusing', lambda x: x[9], samples=[[1.0]])"
    )
    assert (status, lines[1]) == (1, ["Refusing", "0", "error", "IndexError"])


def test_checking_nothing_is_no_success(check):
    status, lines = check("x = 1")
    assert (status, lines[-1][:3]) == (1, ["Nothing", "was", "checked:"])


def test_a_missing_file(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "nowhere.py"])
    assert "no file nowhere.py" in capsys.readouterr().err


def test_ops_are_listed():
    command = [sys.executable, "-m", "gradtape", "ops"]
    listing = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert ["Sin", "elementwise", "rule"] in [line.split() for line in listing.splitlines()]
