"""Each layer against its formula in plain NumPy."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from support import NO_WARNINGS, assert_close, random_like

import gradtape as gt
from gradtape import nn

pytestmark = NO_WARNINGS


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def scrambled(layer):
    """Fill a layer with random values, so that no zero bias hides a fault. Returns them."""
    names = layer.named_variables
    state = dict(zip(names, random_like(layer.variables, seed=3), strict=True))
    layer.load_state(state)
    return state


LAYERS = {
    "Dense": (lambda **kw: nn.Dense(4, 3, np.tanh, **kw), (2, 4)),
    "Conv2D": (lambda **kw: nn.Conv2D(4, 2, 2, groups=2, **kw), (2, 3, 3, 4)),
    "Conv2DTranspose": (lambda **kw: nn.Conv2DTranspose(4, 2, 3, 2, "same", **kw), (1, 2, 2, 4)),
    "LayerNorm": (lambda **kw: nn.LayerNorm(4, **kw), (2, 4)),
    "BatchNorm": (lambda **kw: nn.BatchNorm(4, **kw), (3, 4)),
    "BatchNorm-eval": (lambda **kw: nn.BatchNorm(4, **kw).eval(), (3, 4)),
    "LSTM": (lambda **kw: nn.LSTM(4, 2, **kw), (2, 3, 4)),
    "GRU": (lambda **kw: nn.GRU(4, 2, **kw), (2, 3, 4)),
    "MultiHeadAttention": (lambda **kw: nn.MultiHeadAttention(4, 2, **kw), (2, 3, 4)),
}


def output(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("name", LAYERS)
def test_float64_data_leaves_a_layer_in_float32(name):
    make, shape = LAYERS[name]
    layer, x = make(), normal(*shape)
    with gt.GradientTape() as tape:
        y = output(layer(x))
    results = [y, *tape.gradient(y, layer.trainable_variables), *layer.variables]
    assert {each.dtype for each in results} == {np.dtype(np.float32)}
    assert_close(output(layer(x.tolist())), y, 0)
    with pytest.raises(ValueError, match="last axis of length 4"):
        layer(x[..., :1])


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match_differences(name):
    make, shape = LAYERS[name]
    layer = make(dtype=float)

    def loss(values):
        return np.sum(np.sin(output(layer.with_parameters(values[1:])(values[0]))))

    values = [normal(*shape), *random_like(layer.trainable_variables)]
    pairs = list(zip(values, random_like(values, seed=1), strict=True))
    above, below = (loss([x + step * d for x, d in pairs]) for step in (1e-6, -1e-6))
    slope = sum(np.sum(g * d) for g, (_, d) in zip(gt.grad(loss)(values), pairs, strict=True))
    assert_close(slope, (above - below) / 2e-6, 1e-6)


def test_dense_flatten_and_sequential():
    model = nn.Sequential([nn.Flatten(), nn.Dense(6, 2, np.tanh, dtype=float), np.exp])
    kernel, bias = scrambled(model).values()
    x = normal(4, 2, 3)
    assert_close(model(x), np.exp(np.tanh(x.reshape(4, 6) @ kernel + bias)))
    assert_close(model[:1](x), x.reshape(4, 6))


def test_convolution_layers():
    x, layer = normal(2, 4, 4, 3), nn.Conv2D(3, 5, 1, stride=2, dtype=float)
    kernel, bias = scrambled(layer).values()
    assert_close(layer(x), x[:, ::2, ::2] @ kernel[0, 0] + bias)
    layer = nn.Conv2DTranspose(3, 5, 2, stride=2, dtype=float)
    kernel, bias = scrambled(layer).values()
    assert_close(layer(x)[:, 1::2, ::2], x @ kernel[1, 0].T + bias)


def test_embedding_adds_the_gradients_of_repeats_and_refuses_strays():
    layer = nn.Embedding(3, 2)
    with gt.GradientTape() as tape:
        y = layer([[2, 0, 2]])
    assert_close(y, layer.table.numpy()[None, [2, 0, 2]], 0)
    assert tape.gradient(y, layer.table).tolist() == [[1, 1], [0, 0], [2, 2]]
    for stray in (-1, 3):
        with pytest.raises(ValueError, match=f"Embedding got the index {stray}"):
            layer([0, stray])
    with pytest.raises(TypeError, match="integers"):
        layer([True, False, True])


def test_batch_norm_tracks_statistics_only_in_training():
    layer, x = nn.BatchNorm(3, decay=0.75, dtype=float), 5 + normal(4, 2, 3)
    layer.scale.assign([1, 2, 3])
    layer.bias.assign([4, 5, 6])

    def expected(mean, variance):
        return (x - mean) / np.sqrt(variance + 1e-5) * [1, 2, 3] + [4, 5, 6]

    assert_close(layer(x), expected(x.mean((0, 1)), x.var((0, 1))))
    running = [0.25 * x.mean((0, 1)), 0.75 + 0.25 * x.var((0, 1), ddof=1)]
    assert_close(layer(x, training=False), expected(*running))
    with pytest.raises(ValueError, match="eval"):
        layer(x[:1, :1])
    assert_close([layer.running_mean, layer.running_variance], running)


def test_dropout_keeps_the_mean_and_follows_the_seed_and_the_mode():
    layer, x = nn.Dropout(0.25), gt.Variable(np.ones(10_000, np.float32))
    gt.random.seed(0)
    with gt.GradientTape() as tape:
        y = layer(x)
    assert y.dtype == np.float32 and np.unique(y.numpy()).tolist() == [0, np.float32(4 / 3)]
    assert abs(y.mean() - 1) < 0.02
    assert_close(tape.gradient(y, x), y, 0)
    assert np.any(layer(x) != y)
    gt.random.seed(0)
    assert_close([layer(x), layer.eval()(x), nn.dropout(x, 1)], [y, x, 0 * x], 0)


def test_lstm():
    layer, x = nn.LSTM(4, 2, dtype=float), normal(3, 5, 4)
    assert layer.bias.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    w, u, b = scrambled(layer).values()
    h, c, outputs = np.zeros((3, 2)), 0, []
    for t in range(5):
        i, f, g, o = np.split(x[:, t] @ w + h @ u + b, 4, -1)
        c = expit(f) * c + expit(i) * np.tanh(g)
        outputs.append(h := expit(o) * np.tanh(c))
    assert_close(layer(x), (np.stack(outputs, 1), (h, c)))


def test_gru():
    layer, x = nn.GRU(4, 2, dtype=float), normal(3, 5, 4)
    w, u, b, recurrent_b = scrambled(layer).values()
    h, outputs = np.zeros((3, 2)), []
    for t in range(5):
        outer, inner = np.split(x[:, t] @ w + b, 3, -1), np.split(h @ u + recurrent_b, 3, -1)
        r, z = expit(outer[0] + inner[0]), expit(outer[1] + inner[1])
        outputs.append(h := (1 - z) * np.tanh(outer[2] + r * inner[2]) + z * h)
    assert_close(layer(x), (np.stack(outputs, 1), h))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrence_resumes_from_a_state_and_skips_padding(kind):
    layer, x = kind(4, 2, dtype=float), normal(3, 5, 4)
    (head, middle), (whole, last) = layer(x[:, :2]), layer(x)
    assert_close(layer(x[:, 2:], middle), (whole[:, 2:], last))
    x[:, 2:] = np.nan
    padded = layer(x, mask=~np.isnan(x[..., 0]))
    assert_close(padded, (np.concatenate([head, np.zeros((3, 3, 2))], 1), middle))
    with pytest.raises(ValueError, match="state with the shapes"):
        layer(x[:1], middle)


def test_multi_head_attention():
    # As many examples as heads and queries, so that a mask on the wrong axis would broadcast.
    layer, x, context = nn.MultiHeadAttention(6, 2, dtype=float), normal(2, 2, 6), normal(2, 4, 6)
    p = scrambled(layer)
    mask, key_mask = normal(2, 2, 4) > -0.5, np.array([[1, 1, 1, 0], [1, 0, 1, 1]])
    mask[..., 0] = True

    def dense(name, x):
        return x @ p[f"{name}.kernel"] + p[f"{name}.bias"]

    q, k, v = dense("query", x), dense("key", context), dense("value", context)
    bias = np.where(mask & (key_mask[:, None] == 1), 0, -np.inf)
    heads = [
        softmax(q[..., head] @ k[..., head].mT / np.sqrt(3) + bias, -1) @ v[..., head]
        for head in (slice(3), slice(3, 6))
    ]
    expected = dense("output", np.concatenate(heads, -1))
    assert_close(layer(x, context, mask=mask, key_mask=key_mask), expected)


def test_initializers():
    gt.random.seed(0)
    shape = (3, 3, 20, 60)
    spreads = [np.std(f(shape).numpy()) for f in (nn.glorot_uniform, nn.he_normal, nn.small_normal)]
    np.testing.assert_allclose(spreads, [np.sqrt(2 / 720), np.sqrt(2 / 180), 0.02], rtol=0.03)
    wide, tall = nn.orthogonal((3, 5)), nn.orthogonal((5, 3))
    assert_close([wide @ wide.T, tall.T @ tall], [np.eye(3)] * 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Dense(3, 2, "relu"), "Give a function"),
        (lambda: nn.Dense(3, nn.relu), "positive integers"),
        (lambda: nn.Dense(3, 2, dtype=int), "floats"),
        (lambda: nn.Dense(3, 2, initializer=lambda shape: 0.0), "initializer gave"),
        (lambda: nn.Conv2D(3, 4, 3, groups=2), "divide"),
        (lambda: nn.MultiHeadAttention(5, 2), "divide"),
        (lambda: nn.Dropout(50), "probability"),
        (lambda: nn.Sequential(nn.Flatten), "layers or functions"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_running_statistics_follow_a_hot_loop(monkeypatch):
    monkeypatch.setattr(gt.config, "native", False)
    layer, gain, x = nn.BatchNorm(3, decay=0.5, dtype=float), gt.Variable(1.0), normal(4, 3)
    mean, variance = 0, 1
    for step in range(12):
        with gt.GradientTape() as tape:
            loss = np.sum(layer(gain * (step * x)) ** 3)
        tape.gradient(loss, layer.trainable_variables)
        mean, variance = (mean + step * x.mean(0)) / 2, (variance + step**2 * x.var(0, ddof=1)) / 2
    assert_close([layer.running_mean, layer.running_variance], [mean, variance])
