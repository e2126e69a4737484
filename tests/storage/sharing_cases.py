"""Cases that start processes. Usage: sharing_cases.py CASE START_METHOD DEVICE

They run apart from pytest, which has threads and has used CUDA, and so is unfit to be forked.
"""

import multiprocessing
import os
import pickle
import resource
import signal
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import simulator
from shared_holdings import descriptors, holdings, message
from support import wait_until

import vmmem

VALUES = np.arange(24, dtype="int32")


def new_array(device, values=VALUES):
    storage = vmmem.Storage.shared(values.nbytes, device)
    return storage.alloc_ndarray(0, values.shape, values.dtype).copyfrom(values)


def backwards(array):
    return array.reshape(2, 12)[::-1, :6:-2]


def add_one(array):
    return array.copyfrom(array.numpy() + 1)


def holds(count, device):
    """A real driver's descriptors and mappings cannot be told from its others."""
    return (device != "cpu" and simulator.ON_GPU) or holdings() == (count, count)


def error_of(action, *arguments):
    try:
        action(*arguments)
    except vmmem.Error as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("it did not fail")


def finish(*processes):
    for process in processes:
        process.join()
        assert process.exitcode == 0


def started(context, target, *arguments):
    process = context.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


# Every way of passing a storage


def as_arguments(array, view, storage):
    assert array.storage is view.storage is storage
    assert view.numpy().tolist() == [[23, 21, 19], [11, 9, 7]]
    assert holds(1, str(array.device))
    assert not any(map(os.get_inheritable, descriptors()))
    add_one(array)


def relay(inbox, onward):
    views = [inbox.get() for _ in range(20)]
    assert len({id(view.storage) for view in views}) == 1
    assert holds(1, str(views[0].device))
    onward.send(add_one(views[0]))


def last_in_line(inbox, replies):
    array = add_one(inbox.recv())
    replies.put([backwards(array), new_array(array.device, VALUES * 2)])


def every_way(context, device):
    inbox, replies, (reader, writer) = context.Queue(), context.Queue(), context.Pipe(False)
    # These start before there is any storage to inherit, and before CUDA is used.
    line = started(context, relay, inbox, writer), started(context, last_in_line, reader, replies)
    executor = ProcessPoolExecutor(1, context)
    executor.submit(int).result()
    pool = context.Pool(1, maxtasksperchild=2)

    array = new_array(device)
    if device == "cpu" or context.get_start_method() != "fork":
        finish(started(context, as_arguments, array, backwards(array), array.storage))
        assert (array.numpy() == VALUES + 1).all()
        array.copyfrom(VALUES)

    for _ in range(20):
        inbox.put(array.view(24))
    finish(*line)  # So the reply is read after its sender has exited.
    view, doubled = replies.get()
    assert view.storage is array.storage
    assert (view.offset, view.shape, view.strides) == (92, (2, 3), (-12, -2))
    assert (array.numpy() == VALUES + 2).all()
    assert (doubled.numpy() == VALUES * 2).all()

    with pool, executor:
        assert pool.apply(add_one, [array]).storage is array.storage
        made_by_pool = pool.apply(new_array, [device])  # That worker exits at once.
        assert executor.submit(add_one, made_by_pool).result().storage is made_by_pool.storage
        made_by_executor = executor.submit(new_array, device).result()
    assert (array.numpy() == VALUES + 3).all()
    assert (made_by_pool.numpy() == VALUES + 1).all()
    assert (made_by_executor.numpy() == VALUES).all()

    del array, view, doubled, made_by_pool, made_by_executor
    wait_until(lambda: holds(0, device))


# Senders and readers in trouble


def send_messages(pipe, device, stay):
    array = new_array(device)
    pipe.send([message(array) for _ in range(7)])
    del array
    if stay:
        pipe.recv()


def has_a_listener(written):
    name = written[written.index(b"\0vmmem-") + 1 :][:38].decode()
    with open("/proc/net/unix") as sockets:
        return name in sockets.read()


def read_with_few_descriptors(written):
    """Returns the errors, with no descriptor to spare, then one, and so on."""
    limits, errors = resource.getrlimit(resource.RLIMIT_NOFILE), []
    for spare, one in enumerate(written):
        free = [os.dup(0) for _ in range(spare + 1)]
        for descriptor in free:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, (free[-1], limits[1]))
        try:
            assert (pickle.loads(one).numpy() == VALUES).all()
            return errors
        except vmmem.Error as error:
            errors.append(str(error))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    raise AssertionError(errors)


class Written:
    """Pickles as whatever wrote these bytes."""

    def __init__(self, written):
        self.written = written

    def __reduce__(self):
        return pickle.loads, (self.written,)


def trouble(context, device):
    from vmmem.storage.sharing import loans

    ours, theirs = context.Pipe()
    sender = started(context, send_messages, theirs, device, True)
    first, stopped, killed, *others = ours.recv()

    assert (pickle.loads(first).numpy() == VALUES).all()
    assert "read before" in error_of(pickle.loads, first)
    errors = read_with_few_descriptors(others)
    assert len(errors) == 2
    assert all("ulimit -n" in error for error in errors)

    os.kill(sender.pid, signal.SIGSTOP)
    os.waitpid(sender.pid, os.WUNTRACED)
    loans.PATIENCE_SECONDS, patience = 0.1, loans.PATIENCE_SECONDS
    assert "has not answered" in error_of(pickle.loads, stopped)
    loans.PATIENCE_SECONDS = patience

    # It dies while the reader is waiting for its answer.
    signal.signal(signal.SIGALRM, lambda *_: sender.kill())
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    expected = "ExchangeError: cannot receive a shared storage of 96 bytes: its sender has ended"
    assert error_of(pickle.loads, killed).startswith(expected)
    with context.Pool(1) as pool:
        for use in add_one, np.asarray, len:
            assert error_of(pool.apply, use, [Written(killed)]).startswith(expected)
        result = pool.apply(Written, [killed])
        assert error_of(getattr, result, "shape").startswith(expected)
    assert holdings() == (0, 0)


def leave_unread_messages(context, pipe, device):
    finish(started(context, send_messages, pipe, device, False))
    pipe.send("the sender has exited")
    signal.pause()


def fork_and_die(pipe, device):
    send_messages(pipe, device, False)
    if os.fork() == 0:
        pipe.send(holdings())
        pipe.recv()
    os._exit(0)


def nothing_is_left(context, device):
    """A keeper ends when the last message is read, or with the sender's parent."""
    ours, theirs = context.Pipe()
    finish(started(context, send_messages, theirs, device, False))
    for written in ours.recv():
        assert (pickle.loads(written).numpy() == VALUES).all()
    wait_until(lambda: not has_a_listener(written))

    parent = context.Process(target=leave_unread_messages, args=(context, theirs, device))
    parent.start()
    written, *_ = ours.recv()
    ours.recv()
    assert has_a_listener(written)
    parent.kill()
    parent.join()
    wait_until(lambda: not has_a_listener(written))

    # A fork of a sender keeps neither the storages of its unread messages nor its socket.
    sender = started(context, fork_and_die, theirs, device)
    written, *_ = ours.recv()
    assert ours.recv() == (0, 0)
    os.waitpid(sender.pid, 0)
    assert not has_a_listener(written)
    ours.send(None)


# CUDA


def use_after_fork(inherited, inbox):
    refusal = "DeviceError: CUDA cannot be used in a process that was forked"
    assert error_of(inherited[0].numpy).startswith(refusal)
    assert error_of(message, inherited[0]).startswith(refusal)
    assert error_of(inbox.recv).startswith(refusal)
    inherited.clear()
    assert descriptors() == []


def forked_after_cuda(context, device):
    arrays, (reader, writer) = [new_array(device)], context.Pipe(False)
    child = started(context, use_after_fork, arrays, reader)
    writer.send(new_array(device))
    finish(child)
    with context.Pool(1) as pool:
        assert "forked" in error_of(pool.apply, add_one, [new_array(device)])
    assert (arrays[0].numpy() == VALUES).all()


if __name__ == "__main__":
    case, method, device = sys.argv[1:]
    warnings.simplefilter("error", ResourceWarning)
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    multiprocessing.set_forkserver_preload(["__main__", "vmmem", "support"])
    globals()[case](multiprocessing.get_context(method), device)
