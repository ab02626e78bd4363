"""Ops that are defined on first use have their names from the start."""

import subprocess
import sys

PROGRAM = """
import importlib, pkgutil, sys
import gradtape as gt
from gradtape.ops.op import OPS

for name in ("RandomNormal", "CustomGradient"):
    try:
        gt.register_op(name, abs)
    except ValueError as error:
        print(error)
listed = {op.name for op in gt.list_ops()}
for module in pkgutil.walk_packages(gt.__path__, "gradtape."):
    importlib.import_module(module.name)
for name in ("ops", "gradients"):
    for module in pkgutil.iter_modules(getattr(gt, name).__path__, f"gradtape.{name}."):
        importlib.import_module(module.name)
print("not listed:", sorted(set(OPS) - listed))
"""


def test_their_names_are_taken_and_list_ops_has_them_all():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert output.count("exists already") == 2
    assert output.endswith("not listed: []\n")
