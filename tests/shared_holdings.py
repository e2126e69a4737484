"""What a process holds of shared storages, as the kernel lists it."""

import contextlib
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

from support import wait_until

# The second is the simulated driver's.
NAMES = "/memfd:vmmem-shared", "/memfd:simulated device memory"


def descriptors():
    found = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # that of the listing itself
            if os.readlink(f"/proc/self/fd/{number}").startswith(NAMES):
                found.append(int(number))
    return found


def holdings():
    """The numbers of descriptors and of mappings."""
    maps = Path("/proc/self/maps").read_text()
    return len(descriptors()), sum(map(maps.count, NAMES))


def message(value):
    """What multiprocessing would write."""
    return bytes(ForkingPickler.dumps(value))


def sent_and_received(value):
    """It waits until the sender has let go, so that its thread frees nothing in a later test."""
    received = pickle.loads(message(value))
    lender = getattr(sys.modules.get("vmmem.storage.sharing.lender"), "_lender", None)
    wait_until(lambda: not (lender and lender.loans))
    return received
