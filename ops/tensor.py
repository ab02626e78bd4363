"""`Tensor`: an immutable array with an id, and the guarded ways to get its value out."""

import itertools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from gradtape.ops.listeners import OPEN, Exit, current
from gradtape.ops.op import Array, Shape

if TYPE_CHECKING:
    from gradtape.ops.indexing import Updates

# Ids are never reused, unlike id(), so a record cannot mistake a new tensor for a dead one.
next_id = itertools.count(1).__next__
NO_ID = 0  # stands for an input that is a plain array or number
BORROWED: set[int] = set()  # ids of the tensors that stand for a caller's arrays in gt.function
PYTHON_NUMBERS = (bool, int, float, complex)
_NUMPY = (np.ndarray, np.generic)


class Tensor:
    """An immutable array that tapes can follow. Make one with `gt.constant` or `gt.array`.

    It has ndarray's operators and usual methods, and `np.*` functions accept it.
    """

    __slots__ = ("__weakref__", "_deferral", "_place", "_tapes", "_value", "id")
    __pandas_priority__ = 5000  # `series * tensor` comes to us, rather than cutting the gradient

    weak = False  # true of the Python numbers that a trace follows
    id: int
    _value: Any  # an ndarray or a NumPy scalar, which nobody ever writes to
    _tapes: tuple[Any, ...]  # the tapes to tell when this tensor dies
    _deferral: Any  # these two are set only if it began as a `Deferred`
    _place: Any

    def __init__(self, value: Any, dtype: Any = None) -> None:
        self._tapes = ()
        self._value = as_numeric(np.array(as_numeric(value, "Tensor"), dtype), "Tensor")
        self.id = next_id()

    def __del__(self) -> None:
        try:
            tapes = self._tapes
        except AttributeError:  # the constructor was called wrongly, and never ran
            return
        for tape in tapes:
            tape.delete_trace(self.id)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._value.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of the elements."""
        return self._value.dtype  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._value.ndim  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._value.size  # type: ignore[no-any-return]

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes in all elements."""
        return self.size * self.itemsize

    @property
    def flags(self) -> Any:
        """The layout in memory, which code asks for when it is about to use a plain array."""
        return self._exit("Conversion to a NumPy array", "implicit").flags

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("len() or iteration got a 0-d tensor, which has no axis. Use .item().")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self._read().__getitem__, range(len(self)))

    def _read(self) -> "Tensor":
        """The immutable tensor to compute with. Variables override this."""
        return self

    def _exit(self, call: str, how: Exit) -> Any:
        """The value as a read-only array, if every listener lets it go."""
        tensor, stack = self._read(), current()
        for listener in reversed(stack.listeners):
            how = listener.on_exit(tensor, call, how) or how
        if OPEN and how == "implicit":
            stack.tell_strangers(call, (self,), ())
        return read_only(np.asarray(tensor._value))

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy of the value, through which no gradient flows."""
        return np.array(self._exit(".numpy()", "explicit"))

    def item(self, *index: Any) -> Any:
        """One element as a Python number, through which no gradient flows."""
        listeners = current().listeners
        if not listeners and isinstance(value := self._value, _NUMPY):
            return value.item(*index)
        for listener in () if index else listeners:
            if (number := listener.as_number(self)) is not None:
                return number
        return self._exit(".item()", "explicit").item(*index)

    def tolist(self) -> Any:
        """The value as nested Python lists, through which no gradient flows."""
        return self._exit(".tolist()", "explicit").tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self._exit("Conversion to a NumPy array", "implicit"), dtype, copy=copy)

    def __float__(self) -> float:
        return float(self._exit("float()", "implicit").item())

    def __complex__(self) -> complex:
        return complex(self._exit("complex()", "implicit").item())

    def __int__(self) -> int:
        return int(self._exit("int()", "implicit").item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(
                f"An index or count must be one integer, not a {self.dtype} tensor of shape "
                f"{self.shape}."
            )
        return operator.index(self._exit("Use as an index", "implicit"))

    def __bool__(self) -> bool:
        return bool(self._exit("bool()", "branch"))

    def __format__(self, spec: str) -> str:
        return format(self._exit("format()", "text"), spec) if spec else str(self)

    def __repr__(self) -> str:
        name = type(self).__name__
        try:
            value = self._exit("repr()", "text")
            text = np.array2string(value, separator=", ", prefix=name + "(", threshold=100)
        except Exception:  # under vmap, say, there is no one value to show
            text = repr(self._value)
        return f"{name}({text}, shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling and copying both come here, so copies get fresh ids.
        return Tensor, (self._exit("Pickling or copying", "implicit"),)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(
            "t[i] = v cannot change a tensor, which is immutable. Write t = t.at[i].set(v), or "
            "for a variable v.assign(v.at[i].set(value))."
        )

    __hash__ = object.__hash__  # by identity, since == compares elements

    if TYPE_CHECKING:
        # methods.py supplies these: they are built from ops, which are built from tensors.
        def _unary(self) -> "Tensor": ...
        def _binary(self, other: Array, /) -> "Tensor": ...
        def _method(self, *args: Any, **kwargs: Any) -> Any: ...

        __neg__ = __pos__ = __abs__ = __invert__ = _unary
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __pow__ = __matmul__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _binary
        __rpow__ = __rmatmul__ = __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = _binary
        __eq__ = __ne__ = __contains__ = __divmod__ = __rdivmod__ = __round__ = _method
        all = any = argmax = argmin = argpartition = argsort = astype = choose = clip = _method
        compress = conj = conjugate = copy = cumprod = cumsum = diagonal = dot = flatten = _method
        max = mean = min = nonzero = prod = ravel = read_value = repeat = reshape = round = _method
        searchsorted = squeeze = std = sum = swapaxes = take = trace = transpose = var = _method
        T: "Tensor"
        mT: "Tensor"
        real: "Tensor"
        imag: "Tensor"
        at: "Updates"


def wrap(value: Any, tensor_id: int = NO_ID) -> Tensor:
    """A tensor around a value that nobody will write to, with no copy.

    Given an id, this rebuilds a recorded tensor, and no tape hears of the rebuilt one's death.
    """
    tensor = object.__new__(Tensor)
    tensor._value = value
    tensor.id = tensor_id or next_id()
    tensor._tapes = ()
    return tensor


def unwrap(x: Array) -> Any:
    """The value inside a tensor, with no copy and no guard. Anything else passes through."""
    return x._value if isinstance(x, Tensor) else x


def read_only(value: Any) -> Any:
    """A view of an array that refuses writes. Anything else passes through."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.setflags(write=False)
    return value


def is_trainable(dtype: np.dtype[Any]) -> bool:
    """Whether values of this dtype have gradients: floats and complex numbers do."""
    return dtype.kind in "fc"


class NotNumbers(TypeError):
    """A value holds text, dates or other objects, which no tensor can."""


def as_numeric(value: Any, call: str) -> np.ndarray[Any, Any]:
    """A plain ndarray of numbers, refusing the types whose meaning that would change."""
    if type(value) is not np.ndarray:
        kind = type(value)
        if isinstance(value, np.matrix) or kind.__module__.startswith(("numpy.ma", "scipy.sparse")):
            raise TypeError(
                f"{call} got a {kind.__name__}, whose arithmetic differs from an array's. Convert "
                "it first, with np.asarray(matrix), masked.filled(value) or sparse.toarray()."
            )
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise NotNumbers(
            f"{call} got a {type(value).__name__} with dtype {array.dtype}. Pass numbers, "
            "arrays of numbers or tensors."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
