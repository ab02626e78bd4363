"""`to_dot` and `to_mermaid`."""

import numpy as np

import gradtape as gt


def tape_with(name):
    w, data = gt.Variable(2.0, name=name), np.array([1.0, 3.0])
    with gt.GradientTape(debug=True) as tape:
        np.square(w * data + 1)
    return tape


def test_dot():
    assert tape_with("w").to_dot().splitlines() == [
        "digraph tape {",
        "  rankdir=LR;",
        r'  leaf0 [shape=ellipse, label="w\n2"];',
        r'  leaf1 [shape=ellipse, label="data\n[1, 3]"];',
        r'  op0 [shape=box, label="t0 = Multiply(w, data)\n[2, 6]"];',
        r'  op1 [shape=box, label="t1 = Add(t0, 1)\n[3, 7]"];',
        r'  op2 [shape=box, label="t2 = Square(t1)\n[9, 49]"];',
        "  leaf0 -> op0;",
        "  leaf1 -> op0;",
        "  op0 -> op1;",
        "  op1 -> op2;",
        "}",
    ]


def test_mermaid():
    lines = tape_with("w").to_mermaid().splitlines()
    assert lines[:2] == ["flowchart LR", '  leaf0(["w<br>2"])']
    assert lines[3] == '  op0["t0 = Multiply(w, data)<br>[2, 6]"]'
    assert lines[6:] == ["  leaf0 --> op0", "  leaf1 --> op0", "  op0 --> op1", "  op1 --> op2"]


def test_names_stay_text():
    tape = tape_with('"]\\\n<b>')
    assert r'label="\"]\\ <b>\n2"' in tape.to_dot()
    assert 'leaf0(["#34;]#92;#10;#60;b#62;<br>2"])' in tape.to_mermaid()
