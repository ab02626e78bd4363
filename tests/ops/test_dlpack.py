import ctypes
import gc

import jax.numpy as jnp
import numpy as np
import pytest
from support import watching

import gradtape as gt

BLOCK = np.arange(24.0).reshape(2, 3, 4)
LAYOUTS = {
    "compact": BLOCK,
    "transposed": BLOCK.T,
    "stepped": BLOCK[:, ::2, 1::2],
    "reversed": BLOCK[::-1, :, ::-1],
    "broadcast": np.broadcast_to(BLOCK[0, 0], (5, 4)),
    "scalar": np.array(3.0),
    "empty": np.lib.stride_tricks.as_strided(BLOCK, (3, 0, 2), (8, 800, -16)),
}
DTYPES = [bool, np.int8, np.uint16, np.int32, np.float16, np.float32, np.complex64]


def assert_same(got, want):
    np.testing.assert_array_equal(np.asarray(got), want, strict=True)


@pytest.mark.parametrize("array", LAYOUTS.values(), ids=LAYOUTS.keys())
def test_any_layout_goes_in_and_comes_out_contiguous(array):
    assert_same(gt.from_dlpack(array), array)
    exported = np.from_dlpack(gt.from_dlpack(array, copy=False))
    assert_same(exported, array)
    assert exported.flags.c_contiguous


def test_a_byte_offset_is_honoured():
    class Offset:
        """Exports the first three elements, and then moves the offset on by two of them."""

        def __dlpack__(self, **_):
            capsule = np.arange(5.0)[:3].__dlpack__()
            signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_uint64.from_address(address + 40).value = 16  # DLTensor.byte_offset
            return capsule

    assert gt.from_dlpack(Offset()).tolist() == [2, 3, 4]


@pytest.mark.parametrize("copy", [True, None, False])
def test_memory_is_shared_only_on_request(copy):
    source = np.zeros(3)
    tensor = gt.from_dlpack(source, copy=copy)
    assert np.shares_memory(np.asarray(tensor), source) == (copy is False)
    exported = np.from_dlpack(tensor, copy=copy)
    assert np.shares_memory(np.asarray(tensor), exported) == (copy is False)


def test_a_shared_export_is_read_only_and_outlives_its_variable():
    variable = gt.Variable(np.ones(100_000))
    shared = np.from_dlpack(variable, copy=False)
    variable.assign_add(1.0)
    del variable
    gc.collect()
    assert not shared.flags.writeable
    assert (shared == 1).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_round_trip_through_jax(dtype):
    array = BLOCK.astype(dtype).T
    theirs = jnp.from_dlpack(gt.constant(array))
    assert_same(theirs, array)
    assert_same(gt.from_dlpack(theirs), array)


def test_round_trips_through_pytorch_which_cannot_change_the_tensor():
    torch = pytest.importorskip("torch")
    for array in [*LAYOUTS.values(), *map(BLOCK.astype, DTYPES)]:
        tensor = gt.from_dlpack(array, copy=False)
        before, theirs = array.copy(), torch.from_dlpack(tensor)
        back = gt.from_dlpack(theirs)
        theirs.zero_()
        assert_same(tensor, before)
        assert_same(back, before)


def test_what_cannot_be_passed_raises():
    with pytest.raises(BufferError, match="float32"):
        gt.from_dlpack(jnp.ones(2, jnp.bfloat16))
    with pytest.raises(BufferError):
        gt.from_dlpack(np.array(["text"]))
    with pytest.raises(BufferError, match="reversed"):
        np.from_dlpack(gt.constant(BLOCK)[::-1], copy=False)
    with pytest.raises(TypeError, match="not a capsule"):
        gt.from_dlpack(BLOCK.__dlpack__())


@pytest.mark.parametrize("export", [np.from_dlpack, jnp.from_dlpack, gt.from_dlpack])
def test_a_tracked_tensor_is_not_exported(export):
    with watching([1.0, 2.0]) as (_, x):
        with pytest.raises(TypeError, match="lose its gradient"):
            export(x * 2)
        assert export(gt.stop_gradient(x)).tolist() == [1, 2]
