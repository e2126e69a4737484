"""DLPack through ctypes: to look inside our capsules, and to make odd ones."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

Deleter = ctypes.CFUNCTYPE(None, c_void_p)
NAME, USED_NAME = b"dltensor_versioned", b"used_dltensor_versioned"


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


def _api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


new_capsule = _api("PyCapsule_New", ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)
capsule_name = _api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
rename_capsule = _api("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
capsule_pointer = _api("PyCapsule_GetPointer", c_void_p, ctypes.py_object, ctypes.c_char_p)


def contents(capsule):
    return Versioned.from_address(capsule_pointer(capsule, NAME))


class Handmade:
    """Sixteen int32 values in a capsule, with any fields replaced."""

    def __init__(self, shape=(4, 4), strides=None, **fields):
        self.values = (c_int32 * 16)(*range(16))
        self.deletions = deletions = []
        self.struct = Versioned(
            major=1,
            deleter=Deleter(deletions.append),
            data=ctypes.addressof(self.values),
            device_type=1,
            ndim=len(shape or ()),
            bits=32,
            lanes=1,
            shape=(shape and (c_int64 * len(shape))(*shape)) or None,
            strides=(strides and (c_int64 * len(strides))(*strides)) or None,
        )
        for name, value in fields.items():
            setattr(self.struct, name, value)
        self.capsule = new_capsule(ctypes.addressof(self.struct), NAME, None)


class Legacy:
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


SetError = ctypes.CFUNCTYPE(None, c_void_p, ctypes.c_char_p, ctypes.c_char_p)


class Table(ctypes.Structure):
    """The C exchange table. ctypes raises the exceptions that its Python functions set."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("older", c_void_p),
        ("allocate", ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, SetError)),
        ("from_object", ctypes.PYFUNCTYPE(c_int32, ctypes.py_object, c_void_p)),
        ("to_object", ctypes.PYFUNCTYPE(c_int32, c_void_p, c_void_p)),
        ("borrow_from_object", c_void_p),
        ("current_work_stream", ctypes.PYFUNCTYPE(c_int32, c_int32, c_int32, c_void_p)),
    )

    @classmethod
    def of(cls, kind):
        return cls.from_address(
            capsule_pointer(kind.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
        )

    def take(self, array):
        """The caller must pass the tensor to `give`, or call its deleter."""
        result = POINTER(Versioned)()
        assert self.from_object(array, ctypes.byref(result)) == 0
        return result.contents

    def give(self, tensor):
        result = ctypes.py_object()
        assert self.to_object(ctypes.byref(tensor), ctypes.byref(result)) == 0
        array = result.value
        _api("Py_DecRef", None, ctypes.py_object)(array)
        return array

    def new(self, prototype):
        """A tensor like that of a Versioned, or the kind and message of the error."""
        result, errors = POINTER(Versioned)(), []
        set_error = SetError(lambda _, *error: errors.append(b": ".join(error).decode()))
        tensor = ctypes.byref(prototype, Versioned.data.offset)
        status = self.allocate(tensor, ctypes.byref(result), None, set_error)
        assert status == -len(errors)
        return errors[0] if errors else result.contents

    def work_stream(self, device):
        result = c_void_p(5)
        assert self.current_work_stream(*device, ctypes.byref(result)) == 0
        return result.value or 0
