"""Discrete Fourier transforms: all of `np.fft`."""

import numpy as np

from gradtape.ops.overrides import PUBLIC

_FROM_NUMPY = {name: getattr(np.fft, name) for name in np.fft.__all__}
globals().update({name: PUBLIC.get(value, value) for name, value in _FROM_NUMPY.items()})

__all__ = list(_FROM_NUMPY)
