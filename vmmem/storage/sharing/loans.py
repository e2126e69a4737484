"""How the reader of a message gets a descriptor from its sender.

A pipe carries only bytes. So a message names a Unix datagram socket of its sender's, and a random
ticket. The reader sends FETCH and the ticket if it needs the descriptor, and then always RETURN and
the ticket. The socket's name is abstract, so a killed sender leaves no file. Anyone can see that
name, but only a reader of the message knows the ticket, and only its sender the key in the answer.

As a script, this is the *keeper*, which answers for a sender that has exited. So it imports only
the standard library.
"""

import contextlib
import errno
import marshal
import os
import select
import socket
import sys
import time
from array import array
from typing import NamedTuple

_FETCH, _RETURN = b"F", b"R"
_LONGEST_DATAGRAM = 64

# How long a reader waits for a sender that is stopped, and a keeper for a reader.
PATIENCE_SECONDS = 60
# How often each of those checks whether the other side is still there.
_CHECK_SECONDS = 0.2


class Ticket(NamedTuple):
    address: bytes
    number: bytes


class Loan:
    def __init__(self, key: bytes, descriptor: int, holder: object) -> None:
        self.key, self.descriptor = key, descriptor
        self.holder = holder  # keeps the descriptor open


Loans = dict[bytes, Loan]  # by the ticket's number


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


# The sender's side


def answer(listener: socket.socket, loans: Loans, seconds: float) -> bool:
    """Answer one request, and return whether one came in time. The socket must not block."""
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    if not poller.poll(seconds * 1000):
        return False
    with contextlib.suppress(OSError):  # The reader has gone, or else it will ask again.
        request, reader = listener.recvfrom(_LONGEST_DATAGRAM)
        verb, number = request[:1], request[1:]
        if verb == _RETURN:
            if returned := loans.pop(number, None):
                # Without the GIL, the loan itself lasts until the thread that made it next runs,
                # and a queue's thread may sleep for ever.
                returned.holder = None
        elif reader and (loan := loans.get(number)):
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [loan.descriptor])
            listener.sendmsg([loan.key], [rights], 0, reader)
        elif reader:
            listener.sendto(b"", reader)
    return True


# The reader's side


def _ask(channel: socket.socket, ticket: Ticket, descriptors: "array[int]") -> tuple[bytes, int]:
    """The answer, and its flags. Asking again is how a reader learns that the sender has died."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(TimeoutError):
            channel.send(_FETCH + ticket.number)
            key, rights, flags, _ = channel.recvmsg(
                _LONGEST_DATAGRAM, socket.CMSG_LEN(descriptors.itemsize), socket.MSG_CMSG_CLOEXEC
            )
            for _, _, data in rights:
                descriptors.frombytes(data)
            return key, flags
    raise TimeoutError(f"its sender has not answered for {PATIENCE_SECONDS} seconds")


def fetch(ticket: Ticket, key: bytes, descriptors: "array[int]") -> None:
    """Append the descriptor. The caller closes whatever was appended, even after an OSError."""
    with new_socket() as channel:
        channel.settimeout(_CHECK_SECONDS)
        channel.bind("")  # The kernel chooses a name, to which the answer comes.
        try:
            channel.connect(ticket.address)
            answered_key, flags = _ask(channel, ticket, descriptors)
        except ConnectionError:
            raise OSError("its sender has ended, or the message was read before") from None
    if flags & socket.MSG_CTRUNC:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    if answered_key != key or not descriptors:
        raise OSError("the message was read before")


def give_back(ticket: Ticket) -> None:
    """Tell the sender, if it is still there, that the message has been read."""
    with contextlib.suppress(OSError), new_socket() as channel:
        channel.settimeout(PATIENCE_SECONDS)
        channel.connect(ticket.address)
        channel.send(_RETURN + ticket.number)


# The keeper


def _is_running(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def _keep(listener: socket.socket, loans: Loans, parent: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while loans and _is_running(parent) and time.monotonic() < deadline:
        count = len(loans)
        answer(listener, loans, _CHECK_SECONDS)
        if len(loans) < count:
            deadline = time.monotonic() + PATIENCE_SECONDS


class _Closer:
    """The keeper's holder of a descriptor, which several loans may share."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self) -> None:
        os.close(self.descriptor)


def _read_loans(rows: list[tuple[bytes, bytes, int]]) -> Loans:
    closers = {descriptor: _Closer(descriptor) for descriptor in {row[2] for row in rows}}
    return {number: Loan(key, descriptor, closers[descriptor]) for number, key, descriptor in rows}


def _main() -> None:
    listening_descriptor, rows, parent = marshal.load(sys.stdin.buffer)
    if os.fork() == 0:  # The sender waits for this process, but not for its child.
        _keep(socket.socket(fileno=listening_descriptor), _read_loans(rows), parent)


if __name__ == "__main__":
    _main()
