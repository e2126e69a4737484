"""What multiprocessing writes for a shared storage or a view of one, and how that is read.

Importing this module tells multiprocessing's pickler, and no other. A pickle mentions an object
only once, so the views in a message share one loan.
"""

from __future__ import annotations

import errno
import operator
import os
import sys
import traceback
from array import array
from multiprocessing import context, reduction
from typing import Any, NoReturn, Protocol, SupportsIndex

from vmmem.errors import Error, ExchangeError
from vmmem.storage import ordering
from vmmem.storage.ndarray import NDArray
from vmmem.storage.sharing import lender, loans, memory
from vmmem.storage.sharing.memory import Identity
from vmmem.storage.storage import Storage

_Reduced = tuple[Any, ...]


class _Inherited(Protocol):
    """A descriptor that a new process gets as it starts."""

    def detach(self) -> int: ...


def _failure(verb: str, identity: Identity, cause: OSError) -> ExchangeError:
    advice = "; raise `ulimit -n`" if cause.errno == errno.EMFILE else ""
    return ExchangeError(
        f"cannot {verb} a shared storage of {identity.nbytes} bytes: "
        f"{cause.strerror or cause}{advice}"
    )


# Writing


class _Copied:
    """Pickles as its array would. A registered function is not told the protocol, but this is."""

    def __init__(self, array: NDArray) -> None:
        self.array = array

    def __reduce_ex__(self, protocol: SupportsIndex) -> _Reduced:
        return self.array.__reduce_ex__(protocol)


def _reduce_storage(storage: Storage) -> _Reduced:
    shared = memory.memory_of(storage)
    if shared is None:
        return storage.__reduce__()
    # The reader cannot wait for this process's streams.
    ordering.wait_on_host(storage)
    if context.get_spawning_popen():
        return _inherit, (shared.identity, reduction.DupFd(shared.descriptor))
    try:
        ticket = lender.lend(loans.Loan(shared.identity.key, shared.descriptor, storage))
    except OSError as cause:
        raise _failure("send", shared.identity, cause) from cause
    return _receive, (shared.identity, ticket)


def _reduce_array(view: NDArray) -> _Reduced:
    if memory.memory_of(view.storage) is None:
        return operator.getitem, ((_Copied(view),), 0)
    return _view, (view.storage, view.offset, view.shape, view.strides, str(view.dtype))


reduction.register(Storage, _reduce_storage)
reduction.register(NDArray, _reduce_array)


# Reading


class Unreceived:
    """Stands in a Pool's task or result for what could not be received, and raises on any use.

    A Pool waits for ever if it cannot read a message. This way the error reaches the caller.
    """

    def __init__(self, error: Error) -> None:
        self._error_class, self._text = type(error), str(error)

    def _raise(self, *arguments: object) -> NoReturn:
        raise self._error_class(self._text)

    __getattr__ = __getitem__ = __len__ = __reduce_ex__ = _raise

    def __repr__(self) -> str:
        return f"<{self._text}>"


def _is_read_by_a_pool() -> bool:
    """Whether the nearest caller, other than this module and a pipe or a queue, is a Pool."""
    carriers = __name__, "multiprocessing.connection", "multiprocessing.queues"
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return next((name for name in modules if name not in carriers), "") == "multiprocessing.pool"


def _inherit(identity: Identity, inherited: _Inherited) -> Storage:
    descriptor = inherited.detach()
    try:
        return memory.find(identity) or memory.open_descriptor(identity, descriptor)
    finally:
        os.close(descriptor)


def _fetch(identity: Identity, ticket: loans.Ticket) -> Storage:
    descriptors = array("i")
    try:
        loans.fetch(ticket, identity.key, descriptors)
        return memory.open_descriptor(identity, descriptors[0])
    except OSError as cause:
        raise _failure("receive", identity, cause) from None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _receive(identity: Identity, ticket: loans.Ticket) -> Storage | Unreceived:
    try:
        return memory.find(identity) or _fetch(identity, ticket)
    except Error as error:
        if _is_read_by_a_pool():
            return Unreceived(error)
        raise
    finally:
        loans.give_back(ticket)


def _view(
    storage: Storage | Unreceived,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: str,
) -> NDArray | Unreceived:
    if isinstance(storage, Unreceived):
        return storage
    return storage.alloc_ndarray(offset, shape, dtype, strides=strides)
