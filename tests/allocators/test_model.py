"""The public API against a simple model, with every invariant checked after each step."""

import os
import pickle
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import weight_files
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import KIB, MIB, PAGE, EventfulBackend, read, write

import vmmem

SIZES = st.one_of(
    st.integers(0, 300),
    st.integers(0, 70 * KIB),
    st.builds(
        lambda half_pages, skew: half_pages * MIB + skew,
        st.integers(1, 6),
        st.sampled_from([-1, 0, 4097]),
    ),
)
ALIGNMENTS = st.sampled_from([1, 64, 512, 4 * KIB, 64 * KIB, PAGE])
DTYPES = st.sampled_from(["uint8", "float32", "int64", "bfloat16", "int4", "int16x3"])
PICK = st.integers(0, 1000)
BOUNDS = st.none() | st.integers(-9, 9)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([1, 2, -1, -3]))


@dataclass
class Block:
    """What the model knows of a block. It is live while anything holds it."""

    address: int
    contents: np.ndarray
    holders: list = field(default_factory=list)
    max_nbytes: int | None = None
    zeroes_growth: bool = False


class Machine(RuleBasedStateMachine):
    def __init__(self, make_allocator):
        super().__init__()
        self.allocator = make_allocator()
        self.device = self.allocator.device
        self.streams = [None]
        if self.device.type in (vmmem.cuda().type, vmmem.pinned().type):
            self.streams += [vmmem.Stream(self.device.id) for _ in range(2)]
        self.blocks, self.allocs, self.peak, self.limit = [], 0, 0, None

    def live_bytes(self):
        return sum(len(block.contents) for block in self.blocks)

    def holders(self, kind):
        return [(b, h) for b in self.blocks for h in b.holders if isinstance(h, kind)]

    def pick(self, kind, index):
        found = self.holders(kind)
        return found[index % len(found)]

    def pick_stream(self, index):
        return self.streams[index % len(self.streams)]

    def let_go(self, block, holder):
        block.holders = [other for other in block.holders if other is not holder]
        self.blocks = [other for other in self.blocks if other.holders]

    def synchronize(self):
        for stream in filter(None, self.streams):
            stream.synchronize()

    def add(self, make, nbytes, alignment=64, expected=None):
        try:
            holder = make()
        except vmmem.OutOfMemoryError:
            self.assert_rightly_refused(nbytes)
            return None
        address = holder.data if isinstance(holder, vmmem.Buffer) else holder.data_ptr
        assert address % max(alignment, 64) == 0
        self.synchronize()
        if expected is not None:
            assert np.array_equal(read(self.device, address, nbytes), expected)
        self.allocs += 1
        contents = np.full(nbytes, self.allocs % 255 + 1, np.uint8)
        write(self.device, address, contents)
        self.blocks.append(Block(address, contents, [holder]))
        self.peak = max(self.peak, self.live_bytes())
        return self.blocks[-1]

    def assert_rightly_refused(self, more):
        # A pool may lose up to two pages around each block; a naive allocator loses nothing.
        pooled = self.allocator.type == vmmem.AllocatorType.POOLED
        slack = pooled * 2 * PAGE * (len(self.blocks) + 1)
        assert self.limit is not None
        assert self.live_bytes() + more + slack > self.limit or self.on_segments()

    def has_paging(self):
        return self.allocator.type == vmmem.AllocatorType.POOLED and not self.on_segments()

    def on_segments(self):
        return self.device not in (vmmem.cpu(), vmmem.cuda(0))

    @rule(
        how=st.sampled_from(["alloc", "storage", "empty", "scoped"]),
        nbytes=SIZES,
        alignment=ALIGNMENTS,
        zero=st.booleans(),
        stream=PICK,
    )
    def allocate(self, how, nbytes, alignment, zero, stream):
        zero = zero and self.is_reachable()
        options = {"alignment": alignment, "stream": self.pick_stream(stream)}

        def make():
            if how == "scoped":
                with vmmem.use_allocator(self.allocator):
                    return (vmmem.zeros if zero else vmmem.empty)(
                        nbytes, "uint8", self.device, **options
                    )
            arguments = (nbytes, "uint8") if how == "empty" else (nbytes,)
            return getattr(self.allocator, how)(*arguments, zero=zero, **options)

        self.add(make, nbytes, alignment, np.zeros(nbytes, np.uint8) if zero else None)

    @precondition(has_paging)
    @rule(nbytes=SIZES, room=SIZES, alignment=ALIGNMENTS, zero=st.booleans(), stream=PICK)
    def allocate_growable(self, nbytes, room, alignment, zero, stream):
        most, stream = nbytes + 2 * room, self.pick_stream(stream)
        block = self.add(
            lambda: self.allocator.storage(
                nbytes, alignment, zero=zero, stream=stream, max_nbytes=most
            ),
            *(nbytes, alignment, np.zeros(nbytes, np.uint8) if zero else None),
        )
        if block:
            block.max_nbytes, block.zeroes_growth = most, zero

    def growables(self):
        return [pair for pair in self.holders(vmmem.Storage) if pair[0].max_nbytes is not None]

    @precondition(growables)
    @rule(index=PICK, nbytes=SIZES)
    def resize(self, index, nbytes):
        block, storage = self.growables()[index % len(self.growables())]
        nbytes, former = min(nbytes, block.max_nbytes), len(block.contents)
        if nbytes < former and len(block.holders) > 1:
            with pytest.raises(ValueError, match="cannot shrink"):
                storage.resize(nbytes)
            return
        try:
            storage.resize(nbytes)
        except vmmem.OutOfMemoryError:
            self.assert_rightly_refused(nbytes - former)
            return
        self.synchronize()
        added = np.full(max(nbytes - former, 0), index % 255 + 1, np.uint8)
        if block.zeroes_growth:
            assert not read(self.device, block.address + former, len(added)).any()
        write(self.device, block.address + former, added)
        block.contents = np.concatenate([block.contents[:nbytes], added])
        self.peak = max(self.peak, self.live_bytes())

    @precondition(has_paging)
    @rule(keep=st.booleans(), drops=st.lists(PICK, max_size=2))
    def sleep_and_wake(self, keep, drops):
        keep = keep and self.device != vmmem.cpu()
        self.allocator.sleep(keep)
        for index in drops[: len(self.blocks)]:
            self.drop(index)
        self.allocator.check()
        assert self.allocator.stats()[:2] == (self.live_bytes(), 0)
        self.allocator.wake()
        for block in [] if keep else self.blocks:
            write(self.device, block.address, block.contents)

    @precondition(lambda self: self.limit is not None)
    @rule(nbytes=SIZES)
    def allocate_and_evict(self, nbytes):
        def evict(asked):
            assert asked == nbytes
            self.assert_rightly_refused(nbytes)
            had_blocks = bool(self.blocks)
            if had_blocks:
                self.drop(0)
            return had_blocks

        self.allocator.on_out_of_memory = evict
        assert self.add(lambda: self.allocator.storage(nbytes), nbytes) or not self.blocks
        self.allocator.on_out_of_memory = None

    def is_reachable(self):
        return self.device.type != 12

    @precondition(is_reachable)
    @rule(nbytes=SIZES)
    def load_weights(self, nbytes):
        nbytes = nbytes // 256 * 256 + 256  # so that a device adds no padding
        tensor = weight_files.random_tensor("U16", [nbytes // 2], nbytes)
        with tempfile.TemporaryDirectory() as folder:
            path = weight_files.save(Path(folder, "weights"), {"x": tensor}, misalignment=1)
            self.add(
                lambda: vmmem.load_safetensors(path, self.device, allocator=self.allocator)["x"],
                nbytes,
                expected=np.frombuffer(tensor[2], np.uint8),
            )

    @precondition(lambda self: self.holders(vmmem.NDArray) and self.is_reachable())
    @rule(index=PICK, shared=st.booleans())
    def copy_to_memory_of_no_allocator(self, index, shared):
        block, array = self.pick(vmmem.NDArray, index)
        start, nbytes = array.data_ptr - block.address, array.nbytes
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(nbytes)
            if shared:
                device = "cpu" if self.on_segments() else self.device
                storage = vmmem.Storage.shared(nbytes, device)
            else:
                storage = vmmem.Storage.from_file(file.name, mode="r+")
            copy = storage.alloc_ndarray(0, nbytes, "uint8").copyfrom(array.view(nbytes, "uint8"))
            assert np.array_equal(copy.numpy(), block.contents[start : start + nbytes])

    @precondition(lambda self: self.blocks)
    @rule(index=PICK)
    def drop(self, index):
        block, holder = self.pick(object, index)
        if isinstance(holder, vmmem.Buffer):
            self.allocator.free(holder)
            with pytest.raises(ValueError, match="already freed"):
                self.allocator.free(holder)
        self.let_go(block, holder)

    @precondition(lambda self: self.holders(vmmem.Buffer))
    @rule(index=PICK)
    def wrap(self, index):
        block, buffer = self.pick(vmmem.Buffer, index)
        block.holders = [vmmem.Storage(buffer)]

    @precondition(lambda self: self.holders(vmmem.Storage))
    @rule(index=PICK)
    def detach(self, index):
        block, storage = self.pick(vmmem.Storage, index)
        if len(block.holders) == 1:
            block.holders = [storage.detach()]
        else:
            with pytest.raises(ValueError, match="cannot detach"):
                storage.detach()

    @precondition(lambda self: self.holders(vmmem.Storage | vmmem.NDArray))
    @rule(
        index=PICK,
        offset=st.integers(0, 130),
        shape=st.lists(st.integers(0, 9), max_size=3),
        dtype=DTYPES.map(vmmem.DataType),
    )
    def carve(self, index, offset, shape, dtype):
        block, parent = self.pick(vmmem.Storage | vmmem.NDArray, index)
        nbytes = -(-int(np.prod(shape)) * dtype.bits * dtype.lanes // 8)
        aligned = (parent.data_ptr + offset) % max(dtype.bits // 8, 1) == 0
        try:
            if isinstance(parent, vmmem.Storage):
                view = parent.alloc_ndarray(offset, shape, dtype)
            else:
                view = parent.view(shape, dtype, offset)
        except vmmem.InvalidValueError:
            assert offset + nbytes > parent.nbytes or not aligned
            return
        assert aligned
        assert offset + nbytes <= parent.nbytes
        assert (view.data_ptr, view.nbytes) == (parent.data_ptr + offset, nbytes)
        block.holders.append(view)

    @precondition(lambda self: self.holders(vmmem.Storage) and self.is_reachable())
    @rule(index=PICK, where=st.tuples(SLICES, SLICES), reshapes=st.booleans())
    def write_through_a_strided_view(self, index, where, reshapes):
        block, storage = self.pick(vmmem.Storage, index)
        rows = min(storage.nbytes // 8, 8)
        if reshapes:
            whole = storage.alloc_ndarray(0, rows * 8, "uint8").reshape(rows, 8)
        else:
            whole = storage.alloc_ndarray(0, (rows, 8), "uint8", strides=(8, 1))
        view, expected = whole[where], block.contents[: rows * 8].reshape(rows, 8)[where]
        assert np.array_equal(view.numpy(), expected)
        expected += np.arange(expected.size, dtype=np.uint8).reshape(expected.shape)
        view.copyfrom(expected)
        block.holders.append([view])  # The list hides it from rules that need a contiguous array.

    @precondition(lambda self: self.holders(vmmem.NDArray))
    @rule(index=PICK, versioned=st.booleans())
    def export(self, index, versioned):
        block, array = self.pick(vmmem.NDArray, index)
        block.holders.append(array.__dlpack__(max_version=(1, 0) if versioned else None))

    @precondition(lambda self: self.holders(vmmem.NDArray) and self.is_reachable())
    @rule(to=PICK, source=PICK, stream=PICK)
    def copy(self, to, source, stream):
        (block, target), (origin, src) = (self.pick(vmmem.NDArray, i) for i in (to, source))
        count = min(target.nbytes, src.nbytes)
        start, src_start = target.data_ptr - block.address, src.data_ptr - origin.address
        stream = self.pick_stream(stream)
        target.view(count, "uint8").copyfrom(src.view(count, "uint8"), stream=stream)
        block.contents[start : start + count] = origin.contents[
            src_start : src_start + count
        ].copy()
        if stream is not None:
            stream.synchronize()
        restored = pickle.loads(pickle.dumps(src.view(count, "uint8"), 5))
        assert np.array_equal(restored.numpy(), origin.contents[src_start : src_start + count])

    @precondition(lambda self: self.holders(vmmem.NDArray) and len(self.streams) > 1)
    @rule(index=PICK, stream=PICK, erase=st.booleans())
    def record_or_erase(self, index, stream, erase):
        array = self.pick(vmmem.NDArray, index)[1]
        (array.erase_stream if erase else array.record_stream)(self.streams[stream % 2 + 1])

    @rule(limit=st.none() | st.integers(0, 24 * MIB))
    def set_limit(self, limit):
        try:
            self.allocator.limit = limit
        except vmmem.InvalidValueError:
            self.allocator.release()
            assert limit < self.allocator.used_memory
        else:
            self.limit = limit

    @rule(nbytes=st.none() | st.integers(0, 8 * MIB))
    def resize_cache(self, nbytes):
        before = self.allocator.used_memory
        assert self.allocator.resize_cache(nbytes) == before - self.allocator.used_memory
        if nbytes is not None:
            assert self.allocator.release() <= nbytes

    @rule()
    def release(self):
        before = self.allocator.used_memory
        assert self.allocator.release() == before - self.allocator.used_memory
        assert self.blocks or self.allocator.used_memory == 0

    @rule()
    def compact(self):
        assert self.allocator.compact() % PAGE == 0

    @rule()
    def reset_peaks(self):
        self.allocator.reset_peaks()
        self.peak = self.live_bytes()

    @invariant()
    def agrees_with_the_model(self):
        self.allocator.check()
        stats = self.allocator.stats()
        assert (stats.live_bytes, stats.peak_live_bytes) == (self.live_bytes(), self.peak)
        assert (stats.allocs, stats.live_blocks) == (self.allocs, len(self.blocks))
        assert stats.live_bytes <= stats.reserved_bytes <= stats.peak_reserved_bytes
        assert self.allocator.limit == self.limit
        assert self.limit is None or stats.reserved_bytes <= self.limit
        end = 0
        for block in sorted(self.blocks, key=lambda block: block.address):
            assert block.address >= end
            end = block.address + max(len(block.contents), 1)
            assert self.allocator.base_ptr(end - 1) == block.address
            assert np.array_equal(
                read(self.device, block.address, len(block.contents)), block.contents
            )

    def teardown(self):
        for _, buffer in self.holders(vmmem.Buffer):
            self.allocator.free(buffer)


@pytest.mark.parametrize("kind", [vmmem.NaiveAllocator, vmmem.PooledAllocator])
@pytest.mark.parametrize("device", ["cpu", "cuda:0", "cuda:2", "pinned", "12:0"])
def test_against_the_model(kind, device):
    def make_allocator():
        return kind(device, backend=EventfulBackend() if device == "12:0" else None)

    pooled = kind is vmmem.PooledAllocator
    examples = {"cpu": 150, "cuda:0": 50}.get(device, 25) if pooled else 25
    if os.environ.get("VMMEM_TEST_BRIEFLY"):  # `make test` has already run them all.
        examples //= 5
    run_state_machine_as_test(
        lambda: Machine(make_allocator),
        settings=settings(
            max_examples=examples,
            stateful_step_count=60,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
