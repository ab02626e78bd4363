"""The generated reader of a call never accepts what `Signature` would read differently."""

import collections
import dataclasses
import math

import numpy as np
import pytest

import gradtape as gt
from gradtape.graph.lookalike import reader_like
from gradtape.graph.signature import Signature, same_objects

X = np.array([1.0, 2.0, -3.0])
X32 = X.astype(np.float32)
Params = dataclasses.make_dataclass("Params", ["weights"])
T, U = gt.constant(X), gt.constant(-X)
ARGUMENTS = [
    *[X, -X, X[:2], X[None], X32, X.astype(">f8"), X.view(np.recarray), np.array("a"), T, U],
    *[gt.constant(X32), gt.Variable(X), np.float64(1), np.float32(1), np.array(1.0), Params(X)],
    *[1, 2, 2**60, True, 1.0, 2.0, 0.0, -0.0, math.nan, "a", "b", None, slice(1), [], (), {}],
    *[[X], (X,), [X, X], [[X]], [T, T], [T, U], [U, U], {"a": X}, {"b": X}, {1: X}, {1.0: X}],
    *[{"a": X, "b": -X}, {"b": -X, "a": X}, collections.OrderedDict(a=X), {"a": [X, 1]}],
]


@pytest.mark.parametrize("lifted", [False, True])
def test_the_short_cut_reads_a_call_as_the_signature_does(lifted):
    signature, hits = Signature(), 0
    for n in range(5 * lifted):
        signature.lift_changing_numbers(signature.read((n,), {}))
    calls = [signature.read((x,), {}) for x in ARGUMENTS]
    calls += [signature.read((), {"a": X}), signature.read((X,), {"a": X})]
    for read in filter(None, map(reader_like, calls)):
        for call in calls:
            if quick := read(call.args, call.kwargs):
                hits += 1
                assert (quick.key, quick.positions) == (call.key, call.positions)
                assert same_objects(quick.leaves, call.leaves)
                assert repr(quick.values) == repr(call.values)
    assert hits >= len(calls) - 5
