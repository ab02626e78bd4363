"""Samples of the rest of NumPy's elementwise functions."""

from samples.core import by_name
from samples.record import complex_normal, normal, sample, uniform

for name in ("arcsin", "arccos", "arctan", "arcsinh", "arctanh", "exp2", "sinc"):
    sample(name, by_name(name), uniform(-0.9, 0.9, 2, 3))
    sample(f"{name}-complex", by_name(name), complex_normal(4))
for name in ("reciprocal", "log2", "log10"):
    sample(name, by_name(name), uniform(1.2, 3, 2, 3))
    sample(f"{name}-complex", by_name(name), complex_normal(4))
for name in ("cbrt", "fabs", "degrees", "rad2deg", "radians", "deg2rad", "i0", "modf"):
    sample(name, by_name(name), [-2.3, 0.4, 1.6])
for name in ("fmax", "fmin", "hypot", "arctan2", "logaddexp", "logaddexp2", "copysign"):
    sample(name, by_name(name), normal(2, 1, 3), normal(2, 1))
sample("arccosh", by_name("arccosh"), uniform(1.2, 3, 2, 3))
sample(
    "arccosh-complex",
    by_name("arccosh"),
    complex_normal(4),
    not_in_jax="its slope has the wrong sign left of the imaginary axis",
)
sample("fmod", by_name("fmod"), [3.3, -1.2, 0.4], [1.5, 0.7, -2.0])
sample("divmod", by_name("divmod"), [3.3, -1.2, 0.4], [1.5, 0.7, -2.0])
sample("frexp", by_name("frexp"), [3.3, -1.2, 0.4])
sample("ldexp", by_name("ldexp"), normal(3), [2, 0, -3])
sample("heaviside", lambda np, x, y: np.heaviside(np.floor(x), y), [-0.5, 0.5, 1.5], normal(3))
sample("nextafter", by_name("nextafter"), normal(3), normal(3), not_in_jax="it has no rule")
sample("spacing", lambda np, x: x + np.spacing(x), [0.7, -3.0], not_in_jax="it has no rule")
sample("signbit", lambda np, x: x * np.signbit(x), normal(4))
sample(
    "float_power",
    by_name("float_power"),
    uniform(0.5, 2, 3),
    normal(3),
)
sample("power-integers", by_name("power"), normal(2, 1), [0, 1, 2, 3])
sample("angle", lambda np, z: np.angle(z) + np.angle(z, deg=True), complex_normal(3))
sample("unwrap", by_name("unwrap"), [[0.1, 6.0, 7.0], [0.0, -5.0, 0.5]])
sample(
    "nan_to_num",
    lambda np, x: np.nan_to_num(np.where(x > 0, x, np.nan), nan=2.0),
    [-1.0, 0.5, 2.0],
)
sample("nan_to_num-complex", by_name("nan_to_num"), complex_normal(3))
