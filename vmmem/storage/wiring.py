"""Gives the extension the classes to instantiate, and the Python side of its slow paths."""

import atexit
import functools
import os

import numpy as np

from vmmem import errors, manager
from vmmem.allocators import Allocator, NaiveAllocator, PooledAllocator
from vmmem.buffers import Buffer
from vmmem.devices import Device
from vmmem.dtypes import SCALARS, DataType, DTypeLike, from_code, is_torch_dtype
from vmmem.native import _ext
from vmmem.native.binding import lib
from vmmem.numpy_rule import huge_page_switch
from vmmem.storage import dlpack_table
from vmmem.storage.ndarray import NDArray
from vmmem.storage.storage import Storage
from vmmem.streams import BlockStreams, Stream, StreamRef

# Maps each spelling of a dtype that has been used so far to the extension's description of it.
_elements: dict[object, object] = {}


def _find_element(spelling: DTypeLike) -> object:
    dtype = DataType(spelling)
    element = _elements.get(dtype)
    if element is None:
        made = _ext.make_element(
            dtype, dtype.code, dtype.bits, dtype.lanes, SCALARS[dtype.scalar].format
        )
        element = _elements.setdefault(str(dtype), made)
    is_scalar_type = isinstance(spelling, type) and issubclass(spelling, np.generic | int | float)
    if (
        type(spelling) is str
        or isinstance(spelling, np.dtype)
        or is_scalar_type
        or is_torch_dtype(spelling)
    ):
        _elements[spelling] = element
    return element


@functools.cache
def _element_of_code(code: int, bits: int, lanes: int) -> object:
    return _find_element(from_code(code, bits, lanes))


def _allocate_storage(
    allocator: Allocator, nbytes: int, alignment: int, zero: int, stream: object
) -> Storage:
    return allocator.storage(nbytes, alignment, zero=bool(zero), stream=stream)


def _streams_of_block(stream: Stream) -> BlockStreams:
    return BlockStreams(StreamRef(stream.device.id, stream.handle, stream))


def connect() -> None:
    lib.vmmem_stacks_hide(os.fsencode(os.path.dirname(errors.__file__) + os.sep))
    atexit.register(lib.vmmem_stacks_end)
    _ext.configure(
        naive_class=NaiveAllocator,
        pooled_class=PooledAllocator,
        buffer_class=Buffer,
        storage_class=Storage,
        array_class=NDArray,
        device_class=Device,
        stream_class=Stream,
        numpy_array_class=np.ndarray,
        value_error=errors.InvalidValueError,
        type_error=errors.InvalidTypeError,
        index_error=errors.InvalidIndexError,
        buffer_error=errors.ExchangeError,
        error_for_status=errors.error_for_status,
        elements=_elements,
        find_element=_find_element,
        element_of_code=_element_of_code,
        work_stream=dlpack_table.work_stream,
        order_work_stream=dlpack_table.order_work_stream,
        place_result=dlpack_table.place_result,
        allocate_result=dlpack_table.allocate_result,
        default_dtype="float32",
        allocator_objects={},
        defaults=manager.defaults,
        get_overrides=manager.overrides.get,
        choose_allocator=manager.choose_allocator,
        allocate_storage=_allocate_storage,
        streams_of_block=_streams_of_block,
        huge_page_switch=huge_page_switch,
    )
