"""Editors and type checkers see each public name, though many are only made at run time."""

import ast
import inspect

import pytest
from scripts import ROOT

import gradtape as gt
from gradtape.ops import methods

METHODS = [x for x in methods._METHODS if not x.startswith("_") and x not in methods._IN_PLACE]


def names_in(*file_names):
    """The names that these files import or assign, read as a type checker would."""
    trees = [ast.parse((ROOT / name).read_text(encoding="utf-8")) for name in file_names]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return imported | {x.id for x in nodes if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}


@pytest.mark.parametrize(
    ("names", "files"),
    [
        (dir(gt), ["tape/__init__.py", "tape/twins.pyi"]),
        (METHODS, ["ops/tensor.py"]),
        (gt.fft.__all__, ["tape/fft.pyi"]),
        (gt.linalg.__all__, ["tape/linalg.pyi"]),
    ],
)
def test_each_name_is_declared(names, files):
    assert set(names) - names_in(*files) == set(), "for a twin of NumPy's, run `make docs`"


def test_each_public_function_has_a_docstring():
    found = {name: getattr(gt, name) for name in dir(gt)}
    for owner in [gt.Tensor, gt.Variable, *filter(inspect.ismodule, found.values())]:
        for name in getattr(owner, "__all__", vars(owner)):
            found[f"{owner.__name__}.{name}"] = getattr(owner, name)
    public = {name: x for name, x in found.items() if "._" not in name and callable(x)}
    assert [name for name, x in public.items() if not inspect.getdoc(x)] == []


def test_a_name_that_loads_inside_a_trace_does_not_spoil_it(monkeypatch):
    for module, name in (gt, "grad"), (gt, "sin"), (gt.special, "erf"):
        getattr(module, name)
        monkeypatch.delitem(vars(module), name)
    compiled = gt.function(lambda x: gt.grad(gt.sin)(x) + gt.special.erf(x))
    assert [compiled(gt.constant(0.0)) for _ in range(2)] == [1, 1]
    assert (compiled.traces, compiled.replays) == (1, 1), compiled.explain()
