"""Samples of the Fourier transforms, convolutions and polynomials."""

from samples.products import calling
from samples.record import complex_normal, normal, sample, uniform

sample("fft.fft", calling("fft.fft"), normal(2, 5))
sample("fft.fft-padded", calling("fft.fft", 6, 0, "ortho"), complex_normal(4, 2))
sample("fft.ifft", calling("fft.ifft", 3, norm="forward"), complex_normal(4))
sample("fft.rfft", calling("fft.rfft", axis=0), normal(5, 2))
sample("fft.rfft-cut", calling("fft.rfft", 4, norm="ortho"), normal(6))
sample("fft.irfft", calling("fft.irfft"), complex_normal(2, 4))
sample("fft.irfft-odd", calling("fft.irfft", 7, 0, "forward"), complex_normal(3, 2))
sample("fft.hfft", calling("fft.hfft", 5), complex_normal(4))
sample("fft.ihfft", calling("fft.ihfft"), normal(6))
for name in ("fft", "ifft", "rfft", "irfft"):
    draw = normal if name == "rfft" else complex_normal
    sample(f"fft.{name}2", calling(f"fft.{name}2"), draw(2, 3, 4))
    sample(f"fft.{name}n", calling(f"fft.{name}n", (3, 5), (2, 0)), draw(4, 2, 4))
sample("fft.fftshift", calling("fft.fftshift"), normal(3, 4))
sample("fft.ifftshift", calling("fft.ifftshift", 0), normal(3, 4))

for mode in ("full", "same", "valid"):
    sample(f"convolve-{mode}", calling("convolve", mode), complex_normal(7), normal(2))
    sample(f"correlate-{mode}", calling("correlate", mode), normal(4), complex_normal(6))

sample("polyval", calling("polyval"), normal(4), complex_normal(2, 3))
for name in ("polyadd", "polysub", "polymul"):
    sample(name, calling(name), normal(2), normal(4))
LONGER = "its remainder has another length"
sample("polydiv", calling("polydiv"), normal(5), [2, 0.7, -1.3], not_in_jax=LONGER)
sample("vander", calling("vander", 4), normal(3))
sample("polyder", calling("polyder", 2), normal(5))
sample("polyint", lambda np, p, k: np.polyint(p, 2, k), normal(3), normal(2))
sample("poly", calling("poly"), complex_normal(3))
sample("poly-matrix", lambda np, a: np.poly(a).real, [[1, -2, 0.2], [1.3, 0.5, -1], [0.4, 0.1, -2]])
sample("roots", calling("roots"), [1.5, -0.5, 2.0, 1.0], not_in_jax="it needs concrete values")
sample("polyfit", calling("polyfit", 2), uniform(-1, 1, 7), normal(7, 2))
sample(
    "polyfit-weighted",
    lambda np, x, y, w: np.polyfit(x, y, 1, w=w, cov=True),
    *(uniform(-1, 1, 6), normal(6), uniform(1, 2, 6)),
)
