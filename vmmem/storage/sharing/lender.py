"""Keeps each storage that this process has sent, until its message is read.

A thread answers the readers. It starts with the first such message, and ends soon after the last
has been read. If the process exits before that, a keeper takes over; see loans.py.
"""

from __future__ import annotations

import contextlib
import marshal
import multiprocessing
import multiprocessing.spawn
import multiprocessing.util
import os
import signal
import subprocess
import sys
import threading
import time

from vmmem.storage.sharing import loans
from vmmem.storage.sharing.loans import Loan, Loans, Ticket

_RANDOM_BYTES = 16
# The thread waits this long for another message, before it ends.
_IDLE_SECONDS = 1.0
# An exit waits this long for the readers, which usually saves starting a keeper.
_GRACE_SECONDS = 0.05
# A queue's thread may still be writing messages, until a finalizer of priority -5 has joined it.
_EXIT_PRIORITY = -50


class _Lender:
    def __init__(self) -> None:
        self.address = b"\0vmmem-" + os.urandom(_RANDOM_BYTES).hex().encode()
        self.loans: Loans = {}
        self.listener = loans.new_socket()
        self.listener.setblocking(False)
        self.listener.bind(self.address)
        self.thread = threading.Thread(target=self._serve, name="vmmem-lender", daemon=True)
        self.exiting = False

    def _serve(self) -> None:
        # A signal that came to this thread would not interrupt the main thread's system call.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not self.exiting:
            if not loans.answer(self.listener, self.loans, _IDLE_SECONDS) and self._retire():
                return

    def _retire(self) -> bool:
        global _lender
        with _lock:
            if self.loans:
                return False
            if _lender is self:
                _lender = None
        self.listener.close()
        return True

    def stop_thread(self) -> None:
        self.exiting = True
        if self.thread.is_alive():
            loans.give_back(Ticket(self.address, b""))  # This wakes it.
            self.thread.join()

    def start_keeper(self, parent: int) -> None:
        rows = [(number, loan.key, loan.descriptor) for number, loan in self.loans.items()]
        subprocess.run(
            [multiprocessing.spawn.get_executable(), "-I", "-S", loans.__file__],
            input=marshal.dumps((self.listener.fileno(), rows, parent)),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds={self.listener.fileno(), *(row[2] for row in rows)},
            check=False,
        )


_lender: _Lender | None = None
_lock = threading.RLock()


def lend(loan: Loan) -> Ticket:
    global _lender
    number = os.urandom(_RANDOM_BYTES)
    with _lock:
        if _lender is None:
            lender = _Lender()
            try:
                lender.thread.start()
            except RuntimeError:
                # Python 3.12 starts no thread during its exit. The keeper will answer instead.
                if not multiprocessing.util.is_exiting():
                    raise
            _lender = lender
        _lender.loans[number] = loan
        return Ticket(_lender.address, number)


def _before_exit() -> None:
    global _lender
    with _lock:
        lender, _lender = _lender, None
    if lender is None:
        return
    lender.stop_thread()
    parent = multiprocessing.parent_process()
    with lender.listener, contextlib.suppress(OSError):
        # The first process has joined its children by now. A frozen program has no Python to start.
        if parent and parent.pid and not getattr(sys, "frozen", False):
            deadline = time.monotonic() + _GRACE_SECONDS
            while lender.loans and (seconds := deadline - time.monotonic()) > 0:
                loans.answer(lender.listener, lender.loans, seconds)
            if lender.loans:
                lender.start_keeper(parent.pid)
    lender.loans.clear()


def _watch_exit(_: object = None) -> None:
    multiprocessing.util.Finalize(None, _before_exit, exitpriority=_EXIT_PRIORITY)


def _after_fork_in_child() -> None:
    """The parent's socket must close when the parent ends, or its readers would wait in vain."""
    global _lender, _lock
    inherited, _lender, _lock = _lender, None, threading.RLock()
    if inherited:
        inherited.listener.close()
        inherited.loans.clear()


os.register_at_fork(after_in_child=_after_fork_in_child)
_watch_exit()
# A new Process forgets its parent's finalizers.
multiprocessing.util.register_after_fork(_Lender, _watch_exit)
