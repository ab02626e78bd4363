"""A logarithm of a total near 1 keeps the digits of the small terms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradtape as gt

ROWS = np.array([[0, -50, -np.inf], [0, 0, -50], [-5, 0, -np.inf], [-np.inf, -np.inf, 0]])
LOGARITHMS = [np.exp(-50), np.log(2), np.log1p(np.exp(-5)), 0]
LABELS = np.array([0, 0, 1, 2])
FORMS = {
    "logsumexp": lambda x: gt.special.logsumexp(x, axis=1),
    "columns": lambda x: gt.special.logsumexp(x.T, axis=0),
    "weighted": lambda x: gt.special.logsumexp(x, 1, np.ones(3, x.dtype)),
    "signed": lambda x: gt.special.logsumexp(x, 1, -np.ones(3, x.dtype), return_sign=True)[0],
    "log_softmax": lambda x: -gt.special.log_softmax(x + 3, 1)[np.arange(4), LABELS],
    "cross_entropy": lambda x: gt.nn.cross_entropy(x + 3, LABELS, reduction="none"),
    "logaddexp": lambda x: np.logaddexp(np.logaddexp(x[:, 0], x[:, 1]), x[:, 2]),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_terms_count_eagerly_and_compiled(dtype, back_end):
    f = gt.function(lambda x: {name: form(x) for name, form in FORMS.items()})
    for _ in range(2):
        for name, found in f(ROWS.astype(dtype)).items():
            assert found.dtype == dtype
            assert_allclose(found, LOGARITHMS, rtol=8 * np.finfo(dtype).eps, err_msg=name)
    assert f.replays == 1
