"""Eager PyTorch, with `torch.autograd`, `torch.func` and its fused layers and optimisers."""

import os
from functools import partial

import numpy as np
import torch
from torch import func, nn
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

from benchmarks import features
from benchmarks.features import HEADS, MOMENTUM, OPS, RATE, op_loss, squares

output, loss = features.model(torch)
_OWN_SPELLINGS = {
    "gather": {"method": lambda xp, a, b, i: a.index_select(0, i)},
    "at[].add": {"method": lambda xp, a, b, i: a.index_add(0, i, b)},
}


def calls(data):
    """Yield each feature, way and call."""
    for group in (_ops, _transforms, _rules, _draws, _training, _exchange):
        yield from group(data)


def _tensors(arrays, requires_grad=False):
    return [torch.tensor(x, requires_grad=requires_grad) for x in arrays]


def _gradient(f, sources, *args, **options):
    return grad(f(sources, *args), sources, **options)


def _ops(data):
    a, b, i = _tensors([data.x, data.y, data.index])
    for name, spellings in (OPS | _OWN_SPELLINGS).items():
        for way, op in spellings.items():
            yield name, way, partial(op, torch, a, b, i)
            source = a.clone().requires_grad_()
            yield f"{name}, gradient", way, partial(_gradient, op_loss(op, torch), source, b, i)
    yield "Variable", "tensor", partial(torch.tensor, data.x, requires_grad=True)
    yield "assign_sub", "data", partial(a.clone().sub_, b)
    yield "item", "method", a[0, 0].clone().item


def _transforms(data):
    w, v, x = _tensors(data.weights), _tensors(data.directions), torch.tensor(data.x)
    for name, f in features.functional(func, torch).items():
        yield name, "func", partial(f, w, v, x)
    sources = _tensors(data.weights, True)

    def with_dual_numbers():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(output(list(map(forward_ad.make_dual, w, v)), x))

    def two_gradients():
        y = output(sources, x)
        return [grad(end, sources, retain_graph=True) for end in (squares(y), y.sum())]

    first = partial(_gradient, loss, sources, x)
    yield "grad", "autograd", first
    yield "value_and_grad", "autograd", lambda: (y := loss(sources, x), grad(y, sources))
    yield "vjp", "autograd", partial(_gradient, output, sources, x, grad_outputs=x)
    yield "jvp", "autograd", with_dual_numbers
    yield "hvp", "autograd", lambda: grad(first(create_graph=True), sources, v)
    yield "two gradients", "autograd", two_gradients

    f, g = [partial(each, _tensors(data.thin)) for each in (output, loss)]
    whole = partial(torch.autograd.functional.jacobian, vectorize=True)
    yield "jacobian", "func", partial(func.jacrev(f), x[0])
    yield "jacobian", "autograd", partial(whole, f, x[0])
    yield "hessian", "func", partial(func.jacrev(func.grad(g)), x[0])
    yield "hessian", "autograd", partial(torch.autograd.functional.hessian, g, x[0], vectorize=True)
    yield "batch_jacobian", "func", partial(func.vmap(func.jacrev(f)), x)
    yield "batch_jacobian", "autograd", lambda: whole(lambda x: f(x).sum(0), x).transpose(0, 1)


class _Softplus(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return features.softplus(torch, x)

    @staticmethod
    def backward(context, upstream):
        return features.softplus_rule(torch, *context.saved_tensors, upstream)


def _rules(data):
    (source, *w), x = _tensors([data.x, *data.weights], True), torch.tensor(data.x)
    yield "own rule", "Function", partial(_gradient, lambda x: squares(_Softplus.apply(x)), source)

    def recomputed(use_reentrant):
        for each in w:
            each.grad = None
        y = checkpoint(lambda *w: output(w, x), *w, use_reentrant=use_reentrant)
        squares(y).backward()
        return [each.grad for each in w]

    yield "recompute_grad", "checkpoint", partial(recomputed, False)
    yield "recompute_grad", "reentrant", partial(recomputed, True)


def _draws(data):
    shape = data.x.shape
    yield "random.normal", "function", lambda: torch.randn(shape)
    yield "random.uniform", "method", lambda: torch.empty(shape).uniform_(1, 3)
    yield "random.integers", "function", lambda: torch.randint(10, shape)
    yield "random.bernoulli", "function", lambda: torch.rand(shape) < 0.9
    mapped = func.vmap(lambda row: row + torch.randn(row.shape), randomness="different")
    yield "random, in vmap", "func", partial(mapped, torch.tensor(data.x))


def _layer(data, name):
    """A layer's module with the shared weights, and a function of an input in gradtape's layout."""
    side, width, w = data.side, data.width, data.layers[name][1]
    forward = None
    if name == "Dense":
        module, w = nn.Linear(side, side), [w[0].T, w[1]]
    elif name == "Conv2D":
        module = nn.Conv2d(width // 2, width // 2, 3).to(memory_format=torch.channels_last)
        w = [w[0].transpose(3, 2, 0, 1), w[1]]

        def forward(x):
            return module(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    elif name == "LSTM":
        module, w = nn.LSTM(width, width, batch_first=True), [w[0].T, w[1].T, w[2], 0 * w[2]]

        def forward(x):
            return module(x)[0]
    elif name == "MultiHeadAttention":
        module = nn.MultiheadAttention(width, HEADS, batch_first=True)
        w = [np.hstack(w[0:6:2]).T, np.hstack(w[1:6:2]), w[6].T, w[7]]

        def forward(x):
            return module(x, x, x, need_weights=False)[0]
    elif name == "Embedding":
        module = nn.Embedding(side, side)
    else:
        module = nn.LayerNorm(side) if name == "LayerNorm" else nn.BatchNorm1d(side)
    for parameter, value in zip(module.parameters(), w, strict=True):
        parameter.data.copy_(torch.tensor(value))
    return module, forward or module


def _first_kernel(name, gradient):
    """A layer's first gradient, as a view in gradtape's layout."""
    if name == "Conv2D":
        return gradient.permute(2, 3, 1, 0)
    if name == "MultiHeadAttention":
        return gradient[: gradient.shape[1]].T
    return gradient.T if name in ("Dense", "LSTM") else gradient


def _training(data):
    for name, (x, _) in data.layers.items():
        (module, forward), x = _layer(data, name), torch.tensor(x)
        sources = list(module.parameters())

        def step(name=name, forward=forward, x=x, sources=sources):
            first, *others = grad(features.layer_loss(forward(x)), sources)
            return _first_kernel(name, first), *others

        frozen = _layer(data, name)
        frozen[0].requires_grad_(False)
        yield f"nn.{name}", "module", partial(frozen[1], x)
        yield f"nn.{name}, gradient", "autograd", step

    for name, settings in (("SGD", (RATE, MOMENTUM)), ("Adam", ())):
        parameters = _tensors(data.weights, True)
        for parameter, gradient in zip(parameters, _tensors(data.directions), strict=True):
            parameter.grad = gradient
        step = getattr(torch.optim, name)(parameters, *settings, fused=True).step
        yield f"optim.{name}", "fused", lambda step=step, w=parameters: step() or w


def _exchange(data):
    path, saved = data.folder / "torch.pt", _tensors(data.weights)
    loaded, x = _tensors(data.directions), torch.tensor(data.x)

    def save():
        draft = path.with_suffix(".unfinished")
        with draft.open("wb") as file:  # as safe against a crash as gt.save
            torch.save(saved, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        return saved

    save()
    yield "save", "function", save
    yield "load", "function", lambda: list(map(torch.Tensor.copy_, loaded, torch.load(path)))
    yield "DLPack, in", "function", partial(torch.from_dlpack, data.x)
    yield "DLPack, out", "function", partial(np.from_dlpack, x, copy=False)
