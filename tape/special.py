"""Special functions, named as in `scipy.special`."""

from gradtape.ops.softmax import log_softmax, logsumexp, softmax
from gradtape.ops.softmax import sigmoid as expit

__all__ = ["expit", "log_softmax", "logsumexp", "softmax"]
