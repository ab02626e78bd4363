"""Linear algebra: all of `np.linalg`, and four functions of `scipy.linalg`."""

import numpy as np

from gradtape.ops.matrix_functions import expm
from gradtape.ops.overrides import PUBLIC
from gradtape.ops.solvers import cho_factor, cho_solve, solve_triangular

_FROM_NUMPY = {name: getattr(np.linalg, name) for name in np.linalg.__all__}
globals().update({name: PUBLIC.get(value, value) for name, value in _FROM_NUMPY.items()})

__all__ = ["cho_factor", "cho_solve", "expm", "solve_triangular"]
__all__ += _FROM_NUMPY
