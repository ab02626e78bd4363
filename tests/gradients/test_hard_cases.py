"""The hard cases, in eager mode."""

import numpy as np
import pytest
from hard_cases import HARD_CASES


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", HARD_CASES.values(), ids=HARD_CASES)
def test_hard_case(case):
    case.check(case.gradient(case.point))


@pytest.mark.parametrize("wrong", [[2, 0, 8.0001], [2, 1e-6, 8], [2, np.nan, 8], [[2, 0, 8.0]]])
def test_a_wrong_gradient_fails(wrong):
    with pytest.raises(AssertionError):
        HARD_CASES["index-repeats-negative-alias"].check(np.array(wrong))
