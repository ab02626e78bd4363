"""Convolution and pooling beyond the samples: odd geometry, large inputs, ties and errors."""

import numpy as np
import pytest
from samples.networks import convolution, selectors
from support import NO_WARNINGS, assert_close, random_like

import gradtape as gt
from gradtape import nn
from gradtape.ops import convolution as kernels

pytestmark = NO_WARNINGS


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


@pytest.mark.parametrize("seed", range(40))
def test_random_geometry_in_several_chunks(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(kernels, "_CHUNK", int(rng.integers(500, 5000)))
    window, stride, dilation = rng.integers(1, 4, (3, 2))
    padding = rng.integers(0, 3, (2, 2)).tolist()
    groups, channels, outputs = rng.integers(1, 3, 3)
    size = dilation * (window - 1) + rng.integers(1, 4, 2)
    x = normal(channels * groups, *size[::-1], 5).T  # far from contiguous
    kernel = normal(*window, channels, outputs * groups)[::-1]
    axes = [selectors(*each) for each in zip(size, window, stride, padding, dilation, strict=True)]
    settings = stride, padding, dilation, groups

    expected = convolution(*axes, groups)
    y, pull = gt.vjp(lambda x, kernel: nn.conv2d(x, kernel, *settings), x, kernel)
    assert_close(y, expected(np, x, kernel))
    upstream, direction = random_like([y, kernel])
    by_x, by_kernel = pull(upstream)
    assert_close(by_x, convolution(*axes, groups, transposed=True)(np, upstream, kernel))
    assert_close(np.sum(by_kernel * direction), np.sum(upstream * expected(np, x, direction)))
    assert_close(nn.conv2d_transpose(upstream, kernel, *settings, size=size), by_x)


@pytest.mark.parametrize("size", [1, 5, 6, 7])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_same_padding_divides_or_multiplies_the_size(size, stride):
    x, kernel = np.ones((1, size, size, 1)), np.ones((2, 3, 1, 1))
    assert nn.conv2d(x, kernel, stride, "SAME", 2).shape[1:3] == (-(-size // stride),) * 2
    assert nn.conv2d_transpose(x, kernel, stride, "same").shape[1:3] == (size * stride,) * 2
    assert nn.conv2d_transpose(x, kernel, stride).shape[2] == (size - 1) * stride + 3


def test_lists_of_integers_and_an_empty_batch():
    assert nn.conv1d([[[1], [2], [4]]], [[[1]], [[10]]]).tolist() == [[[21.0], [42.0]]]
    x, kernel = np.ones((0, 4, 4, 2)), np.ones((3, 3, 2, 5))
    y, pull = gt.vjp(lambda x, kernel: nn.max_pool2d(nn.conv2d(x, kernel), 2), x, kernel)
    assert y.shape == (0, 1, 1, 5)
    assert_close(pull(y), (x, 0 * kernel), 0)


def test_a_pixel_that_no_window_reads_gets_no_gradient():
    x = np.array([1.0, 0.0, 2.0]).reshape(1, 3, 1)
    slopes = gt.grad(lambda x: nn.conv1d(np.sqrt(x), [[[2.0]]], stride=2).sum())(x)
    assert_close(slopes.ravel(), np.array([1, 0, 0.5**0.5]))


@pytest.mark.parametrize("size", [2, 16])
def test_max_pooling_agrees_with_max_on_ties_and_nan(size):
    x = np.maximum(normal(3, 32, 32, 5).round(), 0)
    x[0, :16, :16], x[1, 3, 3, 0] = 7, np.nan
    tiles = (3, 32 // size, size, 32 // size, size, 5)
    y, pull = gt.vjp(lambda x: nn.max_pool2d(x, size), x)
    expected, expected_pull = gt.vjp(lambda x: x.reshape(tiles).max((2, 4)), x)
    assert_close([y, pull(normal(*y.shape))], [expected, expected_pull(normal(*y.shape))])


IMAGES, KERNEL = np.ones((1, 4, 4, 2)), np.ones((3, 3, 2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.conv2d(IMAGES[0], KERNEL), "batch, height, width, channels"),
        (lambda: nn.conv2d(IMAGES, KERNEL, groups=2), "groups=2"),
        (lambda: nn.conv2d(IMAGES, KERNEL, dilation=2), "does not fit"),
        (lambda: nn.conv2d(IMAGES, KERNEL, stride=0), "stride=0"),
        (lambda: nn.conv2d(IMAGES, KERNEL, stride=[1, 2, 2, 1]), "or 2 of them"),
        (lambda: nn.conv2d(IMAGES, KERNEL, padding="full"), "padding='full'"),
        (lambda: nn.conv2d(IMAGES, KERNEL, padding=-1), "padding=-1"),
        (lambda: nn.conv2d_transpose(IMAGES, KERNEL, size=5), r"turn into \(3, 3\)"),
        (lambda: nn.max_pool2d(IMAGES, 5), "does not fit"),
        (lambda: nn.avg_pool2d(IMAGES, 2, padding=2), "less than the size"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_half_precision_kernel_gradient_keeps_growing_over_many_images(monkeypatch):
    monkeypatch.setattr(kernels, "_CHUNK", 1)  # one image at a time
    images = np.ones((2100, 1, 1, 1), np.float16)
    gradient = gt.grad(lambda k: nn.conv2d(images, k).sum())(np.ones((1, 1, 1, 1), np.float16))
    assert gradient.dtype == np.float16 and gradient.item() == 2100
