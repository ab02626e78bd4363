"""PyTorch, eager or under `torch.compile`, with its fused ops and channels-last convolutions."""

import torch
import torch._inductor.compile_fx  # here, so that each measurement need not import the compiler
from torch.nn import functional

from benchmarks.engines.base import LEARNING_RATE, Engine

torch._inductor.config.compile_threads = (
    1  # a pool of compilers takes longer to start than it saves
)


class Adapter(Engine):
    """PyTorch. Its compiler keeps a cache on disk, so only the first run shows its full cost."""

    xp = torch
    relu = staticmethod(torch.relu)
    sigmoid = staticmethod(torch.sigmoid)
    logsumexp = staticmethod(torch.logsumexp)
    cross_entropy = staticmethod(functional.cross_entropy)

    def __init__(self, compiled):
        super().__init__(compiled)
        if compiled:
            # Unrolled, a long loop takes minutes to compile, so compile its body alone.
            self.repeat = torch.compiler.disable(self.repeat, recursive=False)
            self.fold = torch.compiler.disable(self.fold, recursive=False)

    def gradient_step(self, problem):
        loss, parameters = self._prepare(problem)
        return lambda: torch.autograd.grad(loss(), parameters)

    def training_step(self, problem):
        loss, parameters = self._prepare(problem)
        optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True)

        def step():
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            return parameters

        return step

    def _prepare(self, problem):
        parameters = [_native_layout(torch.tensor(x)).requires_grad_() for x in problem.parameters]
        data = [torch.tensor(array) for array in problem.data]
        loss = torch.compile(problem.loss, dynamic=False) if self.compiled else problem.loss
        return lambda: loss(parameters, *data), parameters

    def derivative(self, function):
        if self.compiled:  # the compiler has no double backward, but it can trace torch.func
            return torch.func.grad(lambda x: function(x).sum())

        def slope(x):
            x = x if x.requires_grad else x.detach().requires_grad_()
            return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

        return slope

    def to_numpy(self, value):
        return (value.permute(2, 3, 1, 0) if value.ndim == 4 else value).detach().numpy()

    def split(self, x, parts):
        return x.chunk(parts, -1)

    def dense(self, x, weights, bias):
        if x.ndim == 2:
            return torch.addmm(bias, x, weights)
        return functional.linear(x, weights.T, bias)

    def embed(self, table, indices):
        return functional.embedding(indices, table)

    def gelu(self, x):
        return functional.gelu(x, approximate="tanh")

    def conv(self, x, kernel, bias):
        return functional.conv2d(x.permute(0, 3, 1, 2), kernel, bias, padding=1).permute(0, 2, 3, 1)

    def max_pool(self, x):
        return functional.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)

    def layer_norm(self, x, scale, bias):
        return functional.layer_norm(x, scale.shape, scale, bias)

    def attend(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _native_layout(parameter):
    """Store a convolution's kernel as PyTorch likes it, so that no step has to rearrange it."""
    if parameter.ndim != 4:
        return parameter
    return parameter.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
