"""Data types: DLPack's (code, bits, lanes), under TVM's names."""

import contextlib
import functools
import importlib
import re
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard

import numpy as np

from vmmem.errors import ExchangeError, InvalidTypeError, InvalidValueError


class Scalar(NamedTuple):
    code: int
    bits: int
    format: str = ""
    """The buffer protocol's format code. Only NumPy's built-in types have one."""


_FLOAT8_KINDS = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"
_INTEGER_FORMATS = {1: "", 2: "", 4: "", 8: "b", 16: "h", 32: "i", 64: "l"}

SCALARS: dict[str, Scalar] = {
    **{f"int{bits}": Scalar(0, bits, form) for bits, form in _INTEGER_FORMATS.items()},
    **{f"uint{bits}": Scalar(1, bits, form.upper()) for bits, form in _INTEGER_FORMATS.items()},
    "float16": Scalar(2, 16, "e"),
    "float32": Scalar(2, 32, "f"),
    "float64": Scalar(2, 64, "d"),
    "bfloat16": Scalar(4, 16),
    "complex32": Scalar(5, 32),
    "complex64": Scalar(5, 64, "Zf"),
    "complex128": Scalar(5, 128, "Zd"),
    "bool": Scalar(6, 8, "?"),
    **{f"float8_{kind}": Scalar(code, 8) for code, kind in enumerate(_FLOAT8_KINDS.split(), 7)},
    "float6_e2m3fn": Scalar(15, 6),
    "float6_e3m2fn": Scalar(16, 6),
    "float4_e2m1fn": Scalar(17, 4),
}
_NAME_BY_CODE = {(scalar.code, scalar.bits): name for name, scalar in SCALARS.items()}
_MAX_LANES = 2**16 - 1
_NAME_WITH_LANES = re.compile(r"(\w+)x([1-9][0-9]{0,4})")


class DataType(str):
    """The type of an array's elements, from anything that a ``dtype`` argument accepts.

    That is whatever NumPy accepts and DLPack can express, or a name such as ``"bfloat16"``,
    ``"float8_e4m3fn"``, ``"int4"`` or ``"float32x4"``, or one of PyTorch's dtypes. A DataType
    is its name, as a string, and also equals the matching NumPy or PyTorch dtype.
    """

    __slots__ = ()

    def __new__(cls, dtype: "DTypeLike") -> "DataType":
        if type(dtype) is DataType:
            return dtype
        scalar, lanes = _parse(dtype)
        if not SCALARS[scalar].format:
            _import_ml_dtypes_once()
        return super().__new__(cls, scalar if lanes == 1 else f"{scalar}x{lanes}")

    @property
    def scalar(self) -> str:
        """The name of one lane's type."""
        return _split_lanes(str(self))[0]

    @property
    def lanes(self) -> int:
        """The number of scalars in one element."""
        return _split_lanes(str(self))[1]

    @property
    def code(self) -> int:
        """DLPack's type code."""
        return SCALARS[self.scalar].code

    @property
    def bits(self) -> int:
        """The size of one lane. Types of under 8 bits are packed, lowest bits first."""
        return SCALARS[self.scalar].bits

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return str.__eq__(self, other)
        if not (isinstance(other, np.dtype | type) or is_torch_dtype(other)):
            return NotImplemented
        try:
            return str.__eq__(self, DataType(other))
        except (InvalidTypeError, InvalidValueError):
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return f"DataType('{self}')"


class TorchDType(Protocol):
    """Lets a type checker accept ``torch.dtype`` where PyTorch may not be installed."""

    @property
    def is_floating_point(self) -> bool: ...


DTypeLike: TypeAlias = str | type | np.dtype[Any] | TorchDType


def is_torch_dtype(value: object) -> TypeGuard[TorchDType]:
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype")


def _parse_torch(dtype: TorchDType) -> tuple[str, int]:
    name = str(dtype).removeprefix("torch.")
    if name == "float4_e2m1fn_x2":
        return "float4_e2m1fn", 2
    # PyTorch's int4 and the like take a byte for each value, while vmmem's are packed.
    if name not in SCALARS or SCALARS[name].bits < 8:
        raise InvalidValueError(f"dtype {dtype!r} is not supported: vmmem has no type like it")
    return name, 1


def _split_lanes(name: str) -> tuple[str, int]:
    match = None if name in SCALARS else _NAME_WITH_LANES.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, 1)


def _parse(dtype: Any) -> tuple[str, int]:
    if is_torch_dtype(dtype):
        return _parse_torch(dtype)
    if isinstance(dtype, str):
        scalar, lanes = _split_lanes(str(dtype))
        if scalar in SCALARS and lanes <= _MAX_LANES:
            return scalar, lanes
    try:
        parsed = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError, OverflowError, Warning):
        parsed = None
    if parsed is None:
        error = InvalidValueError if isinstance(dtype, str) else InvalidTypeError
        raise error(f"unknown dtype {dtype!r}")
    name = numpy_name(parsed)
    if name not in SCALARS or parsed.fields is not None or not parsed.isnative:
        raise InvalidValueError(
            f"dtype {dtype!r} is not supported: DLPack has only numbers in native byte order"
        )
    return name, 1


def from_code(code: int, bits: int, lanes: int) -> DataType:
    if (code, bits) not in _NAME_BY_CODE or lanes < 1:
        raise ExchangeError(f"unknown DLPack dtype: code {code}, {bits} bits, {lanes} lanes")
    return DataType(f"{_NAME_BY_CODE[code, bits]}x{lanes}")


def numpy_name(dtype: np.dtype[Any]) -> str:
    """The name of a NumPy type, which for those that vmmem supports is a key of ``SCALARS``.

    ``dtype.name`` imports a module, which fails once the interpreter is exiting.
    """
    if issubclass(dtype.type, np.integer) and dtype.kind in "iu":  # longlong is int64 too
        return f"{'uint' if dtype.kind == 'u' else 'int'}{8 * dtype.itemsize}"
    return str(dtype.type.__name__)


def _import_ml_dtypes() -> None:
    """Importing it registers its types with NumPy, under the names that vmmem uses."""
    with contextlib.suppress(ImportError):
        importlib.import_module("ml_dtypes")


# An array may first be converted in a __del__ at exit, when nothing can be imported any more. So
# the import is tried as soon as a program names a type that needs it.
_import_ml_dtypes_once = functools.cache(_import_ml_dtypes)


def numpy_scalar(dtype: DataType) -> np.dtype[Any]:
    """NumPy's type for one lane. It gives a byte to each value of a packed type."""
    name = dtype.scalar
    if name not in np.sctypeDict:
        _import_ml_dtypes()
    if name not in np.sctypeDict:
        raise ExchangeError(
            f"NumPy has no dtype {name}. Install a release of ml_dtypes that has it, "
            "or view the array as uint8 for its bytes"
        )
    return np.dtype(name)
