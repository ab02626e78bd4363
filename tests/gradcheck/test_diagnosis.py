import gradient_rules
import harder_gradient_rules
import numpy as np
import pytest
from gradient_rules import M, X
from rule_ops import check_case, check_rule

CASES = {
    case["name"]: case
    for case in gradient_rules.CASES + gradient_rules.CONTRACT_CASES + harder_gradient_rules.CASES
}
CAUSES = {
    "wrong_sign": "sign",
    "wrong_offset_1e8_sign": "sign",
    "wrong_tenth_of_a_percent": "constant factor",
    "wrong_variance_n_minus_one": "constant factor",
    "wrong_matrix_not_transposed": "transposed",
    "wrong_transpose_forgotten": "transposed",
    "wrong_reshape_for_transpose": "transposed",
    "wrong_cumsum_not_reversed": "transposed",
    "wrong_roll_wrong_way": "transposed",
    "wrong_flip_forgotten": "reversed",
    "wrong_swapped_inputs": "swapped inputs",
    "wrong_unbroadcast_by_mean": "missing sum over a broadcast axis",
    "wrong_broadcast_first_row": "missing sum over a broadcast axis",
    "wrong_ignores_upstream_of_scalar_loss": "upstream ignored",
    "wrong_masks_by_sign_of_upstream": "not linear",
    "wrong_upstream_by_its_largest": "not linear",
    "wrong_complex_missing_conjugate": "missing conjugate",
    "wrong_complex_abs_conjugated": "missing conjugate",
    "wrong_abs_as_identity": "wrong only for negative inputs",
    "wrong_gather_loses_repeats": "repeated indices",
    "wrong_softmax_diagonal_only": "missing term",
    "wrong_nan_from_masked_branch": "not finite",
    "wrong_gelu_by_sigmoid": "approximation",
    "wrong_integer_dtype": "narrower dtype",
    "contract_float32_gradient_for_float64_input": "narrower dtype",
    "contract_flattened_gradient": "wrong shape",
    "contract_mutates_input": "mutated argument",
    "contract_mutates_upstream": "mutated argument",
}


@pytest.mark.parametrize(("name", "cause"), CAUSES.items())
def test_likely_cause(name, cause):
    report = check_case(CASES[name])
    assert report.failures[0].cause == cause
    assert cause in str(report)


def test_a_wrong_shape_suggests_its_cause():
    unsummed = check_rule(lambda b: M + b, lambda g, b: g, X[:4])
    assert unsummed.failures[0].cause == "missing sum over a broadcast axis"
    assert check_rule(np.transpose, lambda g, m: g, M).failures[0].cause == "transposed"


def test_a_failure_gives_the_input_the_element_and_both_values():
    fault = np.ones(M.shape)
    fault[2, 1] = 3
    report = check_rule(
        lambda a, b: a * np.sin(b),
        lambda g, a, b: (g * np.sin(b), g * a * np.cos(b) * fault),
        2 * M,
        M,
    )
    (failure,) = report.failures
    true_slope = 2 * M[2, 1] * np.cos(M[2, 1])
    assert (failure.input, failure.element) == ("b", (2, 1))
    assert failure.analytic == pytest.approx(3 * true_slope)
    assert abs(failure.numeric - true_slope) <= failure.error < 1e-9
    assert "d output[2, 1] / d b[2, 1]" in str(report)


def test_the_factor_is_stated():
    assert "1/2 times" in str(check_rule(np.square, lambda g, x: g * x, X))
