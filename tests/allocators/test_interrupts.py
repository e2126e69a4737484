"""Ctrl-C at every point where Python can raise it loses no block, allocator or interrupt."""

import _thread
import contextlib
import itertools
import signal
import weakref

import pytest
from support import TESTS, EventfulBackend, MallocBackend, run_python

import vmmem


class Sender:
    """`Sender()[number]` sends a signal. Python checks for one after a call, but not after this."""

    __getitem__ = staticmethod(_thread.interrupt_main)


def interrupt_everywhere(action):
    """Runs `action` with Ctrl-C at Python's first check for signals, then at its second, and so on.

    It yields after each run, and stops once a run has finished without an interrupt.
    """
    sender, checks_left = Sender(), 0

    def handler(number, frame):
        nonlocal checks_left
        checks_left -= 1
        if checks_left == 0:
            raise KeyboardInterrupt
        if checks_left > 0:
            sender[number]

    earlier = signal.signal(signal.SIGINT, handler)
    try:
        for point in itertools.count(1):
            checks_left, interrupted = point, False
            try:
                sender[signal.SIGINT]
                action()
                delivered, checks_left = checks_left == 0, 0
                nothing()  # an interrupt that came during a destructor is raised here
            except KeyboardInterrupt:
                interrupted = True
            yield
            if not interrupted:
                assert not delivered, f"the interrupt at check {point} was swallowed"
                assert point > 2
                return
    finally:
        signal.signal(signal.SIGINT, earlier)


def nothing():
    pass


ACTIONS = {
    "storage": lambda source, stream: source.storage(100, stream=stream),
    "empty": lambda source, stream: source.empty(100, stream=stream),
    "free": lambda source, stream: source.free(source.alloc(100, stream=stream)),
    "adopt": lambda source, stream: vmmem.Storage(source.alloc(100, stream=stream)),
    "detach": lambda source, stream: source.free(source.storage(100, stream=stream).detach()),
    "export": lambda source, stream: vmmem.from_dlpack(
        source.empty(100, stream=stream).view(10).__dlpack__()
    ),
}


def assert_no_block_leaks(action, allocator, stream=None):
    for _ in interrupt_everywhere(lambda: action(allocator, stream)):
        assert allocator.stats().live_blocks == 0


@pytest.mark.parametrize("action", ACTIONS)
def test_no_block_leaks(allocator, action, no_gc):
    assert_no_block_leaks(ACTIONS[action], allocator)


@pytest.mark.cuda
@pytest.mark.parametrize("action", ACTIONS)
def test_no_block_leaks_on_a_stream(action, no_gc):
    assert_no_block_leaks(ACTIONS[action], vmmem.PooledAllocator("cuda"), vmmem.Stream())


@pytest.mark.parametrize("action", ["storage", "empty", "free", "adopt", "detach"])
def test_no_block_leaks_over_a_python_backend(action, no_gc):
    assert_no_block_leaks(
        ACTIONS[action], vmmem.NaiveAllocator("12:0", backend=EventfulBackend()), 5
    )


def test_no_block_leaks_in_debug_mode():
    code = f"""
        sys.path.append({str(TESTS / "allocators")!r})
        from test_interrupts import ACTIONS, assert_no_block_leaks
        for action in ACTIONS.values():
            assert_no_block_leaks(action, vmmem.PooledAllocator("cpu"))
    """
    run_python(code, env={"VMMEM_DEBUG": "1"})


def test_an_interrupted_detach_keeps_the_block(pool, no_gc):
    owner = [pool.storage(100)]

    def detach():
        owner[0] = owner[0].detach()

    for _ in interrupt_everywhere(detach):
        if isinstance(owner[0], vmmem.Buffer):
            owner[0] = vmmem.Storage(owner[0])
        assert pool.owns(owner[0].data_ptr)


@pytest.mark.parametrize("kind", [vmmem.NaiveAllocator, vmmem.PooledAllocator])
def test_no_allocator_leaks_from_its_creation_or_from_the_manager(kind, manager, no_gc):
    usual, backends = manager.get_or_create_allocator("cpu", "pooled"), [MallocBackend()]

    def create_and_look_up():
        manager.set_default_allocator(kind("cpu", backend=backends[0], limit=2**30))
        manager.get_allocator("cpu")
        manager.get_or_create_allocator("cpu")

    for _ in interrupt_everywhere(create_and_look_up):
        manager.set_default_allocator(usual)
        alive, backends[0] = weakref.ref(backends[0]), MallocBackend()
        assert alive() is None


def test_use_allocator_always_ends(pool, no_gc):
    def enter_and_leave():
        with vmmem.use_allocator(pool):
            pass

    for _ in interrupt_everywhere(enter_and_leave):
        assert vmmem.empty(1).storage.allocator is not pool


def test_a_signal_that_is_waiting_aborts_no_free_and_no_deleter(no_gc):
    backend, deleted = MallocBackend(), []
    naive = vmmem.NaiveAllocator("cpu", backend=backend)
    held = [naive.empty(10) for _ in range(5)]
    held.append(vmmem.Storage.from_pointer(64, 0, "cpu", deleter=lambda ptr: deleted.append(ptr)))
    earlier, sender, finished = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        Sender(),
        False,
    )
    with contextlib.suppress(KeyboardInterrupt):
        sender[signal.SIGINT]
        del held
        nothing()
        finished = True
    signal.signal(signal.SIGINT, earlier)
    assert (backend.blocks, deleted, finished) == ({}, [64], False)
