"""Samples of SciPy's special functions, called directly on tensors."""

import importlib

import scipy.special

import gradtape as gt
from samples.record import complex_normal, normal, sample, uniform

# JAX has these too, and compiles them quickly. Differences check all of them.
IN_JAX = "erf erfc erfinv ndtr logit gammaln psi xlogy xlog1py entr logsumexp softmax"


def library(np):
    """The special functions that go with NumPy, or with another library's copy of it."""
    if np.__name__ == "jax.numpy":
        return importlib.import_module("jax.scipy.special")
    return getattr(np, "special", scipy.special)


def special(name, *args, before=(), label="", source=scipy.special, **keywords):
    """A sample of `name(*before, *args)`. The arguments in `before` have no derivative."""
    in_jax = name in IN_JAX.split() and not label.endswith("complex")

    def reference(np, *args):
        function = getattr(library(np), "digamma" if name == "psi" else name)
        return function(*before, *args, **keywords)

    def widened(np, x):  # SciPy answers these in float64, whatever it is given
        return reference(np, x).astype(x.dtype)

    sample(
        f"special.{name}{label}",
        lambda np, *args: getattr(source, name)(*before, *args, **keywords),
        *args,
        reference=widened if name in ("polygamma", "multigammaln") else reference,
        not_in_jax=None if in_jax else "it lacks the function or compiles it slowly",
    )


ANYWHERE = "erf erfc erfcx erfi ndtr log_ndtr expit log_expit exp10 exp2 expm1 cbrt rgamma gamma"
for name in f"{ANYWHERE} gammaln gammasgn psi expi j0 j1 i0 i1 i0e i1e".split():
    special(name, [-2.4, -0.6, 0.3, 1.7, 4.5])
POSITIVE = "erfinv erfcinv ndtri logit entr log1p exp1 loggamma y0 y1 k0 k1"
for name in POSITIVE.split():
    special(name, uniform(0.1, 0.9, 2, 2))
for name in ["erf", "erfcx", "log_ndtr", "gamma", "rgamma", "loggamma", "psi"]:
    special(name, complex_normal(3), label="-complex")
for name in ["beta", "betaln", "xlogy", "xlog1py", "rel_entr", "kl_div"]:
    special(name, uniform(0.3, 3, 2, 1), uniform(0.3, 3, 3))
for name in ["jv", "yv", "iv", "ive", "kv", "gammainc", "gammaincc"]:
    special(name, uniform(0.5, 4, 3), before=(1.5,))
for name in ("betainc", "betaincc"):
    special(name, uniform(0.1, 0.9, 3), before=(1.5, 2.5))
special("jv", complex_normal(3), before=(2.0,), label="-complex")
special("yn", uniform(0.5, 4, 3), before=(2.0,))
special("polygamma", uniform(0.5, 4, 3), before=(2,), source=gt.special)
special("multigammaln", uniform(1.5, 4, 3), source=gt.special, d=3)
special("softmax", normal(2, 3), source=gt.special, axis=None)
special("log_softmax", normal(2, 3), source=gt.special)
special("logsumexp", complex_normal(2, 3), label="-complex", source=gt.special, axis=0)
sample(
    "special.logsumexp-weights",
    lambda np, a, b: gt.special.logsumexp(a, 1, b, return_sign=True),
    normal(3),
    normal(2, 3),
    reference=lambda np, a, b: library(np).logsumexp(a, 1, b, return_sign=True),
)
