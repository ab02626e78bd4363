"""Activations, attention and losses beyond the samples: tails, masks, large inputs and errors."""

import numpy as np
import pytest
from scipy import special
from support import NO_WARNINGS, assert_close

import gradtape as gt
from gradtape import nn

pytestmark = NO_WARNINGS


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def slope(f):
    return gt.grad(lambda x: f(x).sum())


@pytest.mark.parametrize("f", [nn.gelu, nn.silu, nn.softplus])
def test_smooth_relus_become_relu_far_from_zero(f):
    x = np.float32([-1e30, -200, 200, 1e30])
    assert f(x).tolist() == np.maximum(x, 0).tolist()
    assert slope(f)(x).tolist() == [0, 0, 1, 1]
    assert slope(slope(f))(x).tolist() == [0, 0, 0, 0]


def test_left_tails_keep_their_digits():
    assert_close(nn.softplus(-50.0), np.exp(-50))
    assert_close(nn.gelu(-9.0), -9 * special.expit(np.sqrt(8 / np.pi) * (-9 - 0.044715 * 729)))
    assert_close(nn.binary_cross_entropy([50.0, -50.0], [1, 0]), np.exp(-50))


@pytest.mark.parametrize("f", [nn.gelu, nn.layer_norm, nn.log_sigmoid])
def test_large_inputs_agree_with_their_rows(f):
    x = normal(100, 400)
    y, pull = gt.vjp(f, x)
    for row in (0, 99):
        expected, pull_row = gt.vjp(f, x[row])
        assert_close([y[row], pull(np.cos(x))[0][row]], [expected, *pull_row(np.cos(x[row]))])


def test_layer_norm_of_constant_offset_and_half_precision_rows():
    assert nn.layer_norm([3, 3], bias=[1, 2]).tolist() == [1, 2]
    assert nn.layer_norm(np.float32([1e6, 1e6 + 2]), eps=0).tolist() == [-1, 1]
    y = nn.layer_norm(np.float16([-1000, 1000]))
    assert y.tolist() == [-1, 1] and y.dtype == np.float16


def test_a_query_that_may_look_nowhere_gets_zeros():
    q, k, v = normal(3, 2, 4)
    mask = [[0, 0], [1, 0]]
    y, pull = gt.vjp(lambda *qkv: nn.attention(*qkv, mask), q, k, v)
    assert_close(y, np.stack([0 * v[0], v[0]]))
    assert_close(pull(np.ones((2, 4))), (0 * q, 0 * k, np.outer([1, 0], np.ones(4))))


def test_causal_attention_of_the_last_queries_matches_the_whole():
    q, k, v = normal(3, 5, 4)
    assert_close(nn.attention(q[3:], k, v, causal=True), nn.attention(q, k, v, causal=True)[3:])


def test_attention_with_bias_scale_and_dropout():
    (q, k, _), bias = normal(3, 5, 4), normal(5, 5)
    weights = special.softmax(3 * q @ k.T + bias, -1)
    assert_close(nn.attention(q, k, np.eye(5), bias=bias, scale=3), weights)
    gt.random.seed(0)
    dropped = nn.attention(q, k, np.eye(5), bias=bias, scale=3, dropout_rate=0.5).numpy()
    assert set((dropped / weights).round(9).flat) == {0, 2}


def test_hard_and_soft_labels_agree_even_where_a_class_is_ruled_out():
    logits, labels = np.array([[1.0, -np.inf, 3.0], [1e4, 0.0, -1e4]]), [0, 2]
    hard = gt.value_and_grad(nn.cross_entropy)(logits, labels)
    assert_close(hard[0], (np.log1p(np.exp(2)) + 2e4) / 2)
    for dtype in (float, int, bool):
        assert_close(
            gt.value_and_grad(nn.cross_entropy)(logits, nn.one_hot(labels, 3, dtype)), hard
        )


def test_float64_targets_do_not_widen_a_loss():
    x, targets = np.float32([[0.5, 2]]), np.array([[0.25, 0.75]])
    for loss in (nn.cross_entropy, nn.binary_cross_entropy, nn.huber, nn.mean_squared_error):
        assert loss(x, targets).dtype == np.float32


def test_labels_are_checked_under_vmap_too():
    with pytest.raises(ValueError, match="one_hot got the index 3"):
        gt.vmap(lambda label: nn.one_hot(label, 3))(np.array([0, 3]))


X = np.ones((3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.cross_entropy(X, [0, 1, 2]), "label 2 for 2 classes"),
        (lambda: nn.cross_entropy(X, [0, -1, 1]), "label -1"),
        (lambda: nn.cross_entropy(X, [0.0, 1.0, 1.0]), "one integer for each row"),
        (lambda: nn.cross_entropy(X, X * 2), "label 2.0"),
        (lambda: nn.cross_entropy(X[:, :1], X[:, :1]), "binary_cross_entropy"),
        (lambda: nn.cross_entropy(X, [0, 1, 1], "max"), "reduction='max'"),
        (lambda: nn.binary_cross_entropy(X, -X), "label -1.0"),
        (lambda: nn.binary_cross_entropy(X, X * np.nan), "label nan"),
        (lambda: nn.huber(X[:, :1], X[:, 0]), "same shape"),
        (lambda: nn.one_hot([-1], 3), "index -1"),
        (lambda: nn.gelu(X, "none"), "True or False"),
        (lambda: nn.attention(X, X.T, X), "got the shapes"),
        (lambda: nn.attention(X, X, X, np.eye(3)), "bias="),
        (lambda: nn.attention(X, X, X, np.ones((2, 3, 3), bool)), "must broadcast"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
