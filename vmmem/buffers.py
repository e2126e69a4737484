"""A block whose owner must free it by hand."""

from typing import NoReturn, Self, final

from vmmem.errors import InvalidTypeError
from vmmem.native import _ext


@final
class Buffer(_ext.BufferBase):
    """A block from :meth:`Allocator.alloc`.

    As in TVM, dropping it does not free it: pass it to :meth:`Allocator.free`, or give it to a
    :class:`Storage`.
    """

    __slots__ = ()

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        raise InvalidTypeError("a Buffer comes from Allocator.alloc() or Storage.detach()")

    def __repr__(self) -> str:
        return f"Buffer(data={self.data:#x}, size={self.size}, device='{self.device}')"

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError(f"{self!r} cannot be copied or pickled: its block has one owner")
