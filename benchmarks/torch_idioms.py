"""The op samples as PyTorch's users would write them, where NumPy's spelling is not the best."""

import functools

import torch
import torch._numpy
from torch import linalg, special
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gradtape.ops import nest

HOLES = torch.tensor([[0, torch.nan, 0, 0], [torch.nan, 0, 0, torch.nan]])


def promoted(function):
    """Let a function take real and complex arguments together, as PyTorch's products do not."""

    def call(*args):
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in args])
        return function(*[x.to(dtype) for x in args])

    return call


def on_images(function, *settings, **keywords):
    """Let a function take images and a kernel with their channels last, as views."""

    def call(x, *kernel):
        kernel = [each.permute(3, 2, 0, 1) for each in kernel]
        return function(x.permute(0, 3, 1, 2), *kernel, *settings, **keywords).permute(0, 2, 3, 1)

    return call


def solve_with_options(a, b):
    """The sample `solve_triangular-options`."""
    return linalg.solve_triangular(a.mH, b[:, None], upper=True, unitriangular=True)[:, 0]


IDIOMS = {
    # Elementwise functions
    "rint": torch.round,
    "power": torch.pow,
    "power-complex": torch.pow,
    "power-integers": torch.pow,
    "fabs": torch.abs,
    "sign-complex": torch.sgn,
    "degrees": torch.rad2deg,
    "radians": torch.deg2rad,
    "astype": lambda x: x.to(x.dtype.to_complex()) * 1j,
    "round": lambda x: x.round(decimals=1) + x.round(),
    "angle": lambda z: z.angle() + z.angle().rad2deg(),
    "special.log_expit": functional.logsigmoid,
    "special.polygamma": lambda x: special.polygamma(2, x),
    "special.multigammaln": lambda x: special.multigammaln(x, 3),
    "special.gammainc": lambda x: special.gammainc(x.new_tensor(1.5), x),
    "special.gammaincc": lambda x: special.gammaincc(x.new_tensor(1.5), x),
    "special.softmax": lambda x: x.ravel().softmax(0).view_as(x),
    "special.log_softmax": lambda x: x.ravel().log_softmax(0).view_as(x),
    # Reductions
    "prod": lambda x: x.prod(-1).prod(0),
    "cumprod-zero": lambda x: x.ravel().cumprod(0),
    "cumprod-complex": lambda x: x.ravel().cumprod(0),
    "max-axes": lambda x: x.amax((-1, 0)),
    "min-axes": lambda x: x.amin((-1, 0)),
    "max-keepdims": lambda x: x.amax(1, keepdim=True),
    "min-keepdims": lambda x: x.amin(1, keepdim=True),
    "ptp": lambda x: x.amax(1) - x.amin(1),
    "var": lambda x: x.var((0, -1)),
    "var-complex": lambda x: x.var(correction=0),
    "std": lambda x: x.std(1, correction=0, keepdim=True),
    "std-complex": lambda x: x.std(correction=0),
    "cov": lambda x, y: torch.vstack([x, y]).cov(),
    "cov-complex": lambda x: x.T.cov(),
    "nansum": lambda x: (x + HOLES).nansum(1),
    "nanmean": lambda x: (x + HOLES).nanmean(1),
    "nanquantile": lambda x: (x + HOLES).nanquantile(0.3, 1),
    "median": lambda x: x.quantile(0.5, 1),
    "reduce": lambda x: x.logsumexp(1),
    "accumulate": lambda x: x.cummax(0).values,
    "segment_sum": lambda x, ids: x.new_zeros(3, *x.shape[1:]).index_add(0, ids, x),
    # Shapes and indexing
    "copy": torch.clone,
    "reshape-function": torch.ravel,
    "transpose": lambda x: x.permute(-1, 0, 1),
    "squeeze": lambda x: x.squeeze(1)[None, ..., None],
    "flip": lambda x: x.flip(-1),
    "roll": lambda x: x.roll((1, -6), (0, 1)),
    "tile": lambda x: x.tile(2),
    "repeat": lambda x: x.repeat_interleave(2, 0),
    "broadcast_arrays": torch.broadcast_tensors,
    "meshgrid": lambda x, y: [each.contiguous() for each in torch.meshgrid(x, y, indexing="xy")],
    "append": lambda x, y: torch.cat([x.ravel(), y.ravel()]),
    "split": lambda x: x.chunk(2, 1),
    "array_split": lambda x: x.tensor_split(3),
    "unstack": lambda x: x.unbind(1),
    "take": lambda x, i: x[:, i],
    "pad": lambda x: functional.pad(x, (5, 0, 1, 2)),
    "pad-edge": lambda x: functional.pad(x[None], (5, 0, 1, 2), "replicate")[0],
    "set-rows": lambda x, i, v: x.index_put((i,), v),
    "add-rows": lambda x, i, v: x.index_put((i,), v, accumulate=True),
    "sliding_window_view": lambda x: x.unfold(0, 3, 1).unfold(1, 2, 1) ** 2,
    "diag": lambda x: x.diag(-1),
    "diagflat": lambda x: x.diagflat(1),
    "diagonal": lambda x: x.diagonal(1, -1, 0),
    "tril": lambda x: x.tril(1),
    # Products
    "dot": torch.matmul,
    "dot-scalar": torch.mul,
    "dot-stacks": promoted(lambda a, b: torch.tensordot(a, b, ([-1], [-2]))),
    "vdot": lambda a, b: torch.vdot(a.ravel(), b.ravel()),
    "inner": promoted(torch.inner),
    "outer": lambda a, b: torch.outer(a.ravel(), b.ravel()),
    "linalg.outer": torch.outer,
    "linalg.tensordot": lambda a, b: torch.tensordot(a, b, 0),
    "vecdot": linalg.vecdot,
    "vecdot-long": promoted(linalg.vecdot),
    "linalg.vecdot": promoted(lambda a, b: a.mH @ b),
    "matvec": promoted(lambda a, v: (a @ v[..., None])[..., 0]),
    "vecmat": lambda v, a: v.conj() @ a,
    "linalg.cross": lambda a, b: linalg.cross(a, b.expand_as(a)),
    "linalg.multi_dot": promoted(lambda *chain: linalg.multi_dot(chain)),
    "einsum-ij,jk": promoted(torch.matmul),
    # Linear algebra
    "linalg.matrix_transpose": lambda a: a.mT,
    "linalg.trace": lambda a: a.diagonal(0, -2, -1).sum(-1),
    "linalg.solve-broadcast": promoted(linalg.solve),
    "linalg.pinv-hermitian": lambda a: linalg.pinv(a, hermitian=True),
    "linalg.qr-wide": lambda a: linalg.qr(a).R,  # without Q, it has no gradient
    "linalg.solve_triangular": lambda a, b: linalg.solve_triangular(a, b, upper=True),
    "linalg.solve_triangular-options": solve_with_options,
    "linalg.cho_solve": lambda c, b: torch.cholesky_solve(b[:, None], c, upper=True)[:, 0],
    "linalg.expm": linalg.matrix_exp,
    "vander": lambda x: linalg.vander(x, N=4).flip(-1),
    # Networks
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "softmax": lambda x: x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(1),
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu-exact": functional.gelu,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "log_sigmoid": functional.logsigmoid,
    "leaky_relu": functional.prelu,
    "layer_norm": lambda x, scale, bias: functional.layer_norm(x, x.shape[-1:], scale, bias),
    "conv2d": on_images(functional.conv2d),
    "conv2d-depthwise": on_images(functional.conv2d, padding=1, groups=3),
    "max_pool2d": on_images(functional.max_pool2d, 2),
    "avg_pool2d": on_images(functional.avg_pool2d, 2),
    "attention": functional.scaled_dot_product_attention,
    "attention-mask": functional.scaled_dot_product_attention,
    "cross_entropy": functional.cross_entropy,
    "cross_entropy-soft": functional.cross_entropy,
    "binary_cross_entropy": functional.binary_cross_entropy_with_logits,
    "mean_squared_error": functional.mse_loss,
    "huber": lambda x, y: functional.huber_loss(x, y, reduction="sum", delta=2),
}


def spellings(sample):
    """Return the ways in which PyTorch might run a sample, the best first."""

    def through_numpy_layer(*inputs):
        result = sample.expected(*map(torch._numpy.ndarray, inputs), np=torch._numpy)
        return nest.map_leaves(lambda x: getattr(x, "tensor", x), result)

    # Most of PyTorch's functions have NumPy's names. Its NumPy layer covers some others.
    generic = [functools.partial(sample.reference or sample.function, torch), through_numpy_layer]
    if sample.name == "recompute_grad":  # its reference is the plain function
        return [functools.partial(checkpoint, generic[0], use_reentrant=False)]
    return [IDIOMS[sample.name], *generic] if sample.name in IDIOMS else generic


def computed(call):
    """Return a call like this one, whose complex conjugates are computed and not just marked."""
    if not any(x is not None and (x.is_conj() or x.is_neg()) for x in call()):
        return call
    return lambda: [x if x is None else x.resolve_conj().resolve_neg() for x in call()]
