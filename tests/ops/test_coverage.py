"""All of NumPy is accounted for, and `docs/ops.md` says so truthfully."""

import functools
import operator
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from samples import SAMPLES
from scripts import ROOT
from support import float_leaves, of_floats, random_like

import gradtape as gt
from docs import ops_page
from gradtape.ops.overrides import IMPLEMENTATIONS

FUNCTIONS = ops_page.dispatching_names()
# What HIPS autograd 1.9 and MyGrad 2.5 differentiate, of NumPy and scipy.special.
PEER_NAMES = Path(__file__).with_name("peer_names.txt").read_text().split()


@pytest.fixture(scope="module")
def differentiated():
    """The implementations out of which some sample gets a gradient other than zero."""
    found, calls = set(), []

    def spy(protocol):
        def dispatch(self, function, *args, **kwargs):
            result = protocol(self, function, *args, **kwargs)
            if args[0] == "__call__" or not isinstance(function, np.ufunc):
                calls.append((IMPLEMENTATIONS.get(function), float_leaves(result)))
            return result

        return dispatch

    with pytest.MonkeyPatch.context() as patch:
        for protocol in ("__array_function__", "__array_ufunc__"):
            patch.setattr(gt.Tensor, protocol, spy(getattr(gt.Tensor, protocol)))
        for sample in SAMPLES.values():
            f, xs = of_floats(sample)
            variables = list(map(gt.Variable, xs))
            calls.clear()
            with gt.GradientTape(persistent=True) as tape:
                f(*variables)
            for implementation, results in calls.copy():
                results = [x for x in results if isinstance(x, gt.Tensor)]
                if implementation not in found and results:
                    gradients = tape.gradient(results, variables, random_like(results), "zero")
                    if any(x.numpy().any() for x in gradients):
                        found.add(implementation)
    return found


def test_every_dispatching_name_is_supported_or_listed_with_its_reason():
    missing = {name for name, function in FUNCTIONS.items() if function not in IMPLEMENTATIONS}
    assert missing == ops_page.names_in(ops_page.UNSUPPORTED) & FUNCTIONS.keys()


def test_the_names_said_to_have_a_derivative_show_one(differentiated):
    shown = {name for name, f in FUNCTIONS.items() if IMPLEMENTATIONS.get(f, 0) in differentiated}
    assert shown == ops_page.differentiable_names()
    assert len(shown) >= 240


def test_every_supported_name_has_a_twin():
    for name, function in FUNCTIONS.items():
        assert function not in IMPLEMENTATIONS or callable(operator.attrgetter(name)(gt))


@pytest.mark.filterwarnings("ignore:`row_stack`")
@pytest.mark.parametrize("name", PEER_NAMES)
def test_what_the_peers_differentiate(name, differentiated):
    package, *path = name.split(".")
    library = np if package == "np" else scipy
    function = functools.reduce(lambda module, part: getattr(module, part, None), path, library)
    if function is None:
        pytest.skip(f"{name} no longer exists")
    if name == "np.row_stack":  # an old name that only calls vstack
        assert gt.grad(lambda x: function([x, 2 * x]).sum())(1.0) == 3
    elif isinstance(function, np.ufunc) or hasattr(function, "_implementation"):
        assert callable(operator.attrgetter(".".join(path))(gt))
        assert IMPLEMENTATIONS[function] in differentiated
    else:  # it does not dispatch, so there is a sample of its twin
        assert any(key.partition("-")[0] == ".".join(path) for key in SAMPLES)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="fewer functions")
def test_the_page_is_up_to_date():
    # In a process of its own, where no test has registered ops.
    page = subprocess.check_output([sys.executable, "-m", "docs.ops_page"], cwd=ROOT, text=True)
    assert (ROOT / "docs" / "ops.md").read_text() == page, "docs/ops.md is stale: run `make docs`"
