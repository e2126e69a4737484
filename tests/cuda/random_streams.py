"""Random work on two devices. Each has two vmmem.Streams, its legacy stream, two streams of a
framework, and bare handles that come and go. Every block is filled and read back by queued work or
by a graph, and dropped while that work is pending, so any early reuse shows as a wrong byte.

As a script, it takes a number of operations and then any number of seeds."""

import collections
import contextlib
import random
import sys

import witness
from random_blocks import FRAMEWORK_STREAM, SAMPLE, TRANSIENT_STREAM, Block, Lane, Samples
from random_graphs import GraphFamily

import vmmem

MIB = 2**20


class Side:
    """What the test has on one device."""

    def __init__(self, device):
        self.device, self.pool = device, vmmem.PooledAllocator(device, limit=128 * MIB)
        self.own_lanes = [Lane.of_stream(device) for _ in range(2)]
        self.framework_lanes = [Lane.of_handle(device, flags=FRAMEWORK_STREAM) for _ in range(2)]
        self.lanes = [*self.own_lanes, Lane(device, 0), *self.framework_lanes]
        self.live, self.capturing, self.families = [], [], []
        self.large = None
        witness.load_copy_kernel(device.id)  # which is better not done during a capture

    def free_lanes(self):
        return [lane for lane in self.lanes if lane not in self.capturing]


class Exercise:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sides = [Side(vmmem.cuda(id)) for id in (0, 1 % vmmem.cuda_device_count())]
        self.has_peers = witness.can_be_peers(*(side.device.id for side in self.sides))
        self.samples = Samples(vmmem.zeros(8192 * SAMPLE, "uint8", "pinned"))
        self.finished_lanes = collections.deque()
        self.counts = collections.Counter()

    def chance(self, probability):
        return self.random.random() < probability

    def some_lane(self, side):
        if self.chance(0.02):
            return Lane.of_stream(side.device)
        if self.chance(0.06):
            flags = TRANSIENT_STREAM if self.chance(0.3) else 0
            return Lane.of_handle(side.device, self.chance(0.3), flags=flags, temporary=True)
        own = [lane for lane in side.own_lanes if lane not in side.capturing]
        return self.random.choice(own * 2 + side.free_lanes())

    def new_block(self, side, nbytes, lane, alloc=None):
        """None if the pool is full, as graphs and host functions sometimes make it."""
        try:
            block = Block(side.pool, nbytes, lane, alloc)
        except MemoryError:
            self.counts["refused"] += 1
            self.finish_with([lane])
            return None
        self.counts["allocated"] += 1
        block.fill(self.random.randrange(1, 200))
        return block

    def allocate(self, side):
        is_large = not side.large and self.chance(0.002)
        exponent = self.random.uniform(24, 26.2) if is_large else self.random.uniform(0, 21.5)
        if block := self.new_block(side, int(2**exponent), self.some_lane(side)):
            side.live.append(block)
            side.large = block if is_large else side.large
            self.counts["large"] += is_large

    def read_on_peer(self, side, block):
        peer = self.random.choice(self.sides[side is self.sides[0]].free_lanes())
        peer.wait_for(block.lane)
        self.samples.take(block, peer)
        block.lane.wait_for(peer)
        self.counts["read by a peer"] += 1

    def read_back_and_drop(self, side):
        block = self.random.choice(side.live)
        if any(lane in side.capturing for lane in block.users):
            return
        side.live.remove(block)
        side.large = None if block is side.large else side.large
        if self.has_peers and self.chance(0.05):
            self.read_on_peer(side, block)
        reader = block.lane if self.chance(0.4) else self.some_lane(side)
        block.share_with(reader)
        self.samples.take(block, reader)
        if self.chance(0.03):
            self.counts["dropped by a host function"] += 1
            witness.launch_host_function(self.some_free_lane(side), lambda: self.drop(block))
        else:
            self.drop(block)

    def some_free_lane(self, side):
        return self.random.choice(side.free_lanes())

    def drop(self, block):
        block.drop()
        self.finish_with(block.users)

    def finish_with(self, lanes):
        """It may run in a host function, which cannot destroy a handle itself."""
        self.finished_lanes.extend(lane for lane in lanes if lane.temporary)

    def destroy_finished_lanes(self):
        while self.finished_lanes:
            self.finished_lanes.popleft().destroy()

    def disturb(self, side):
        lane, choice = self.some_free_lane(side), self.random.randrange(16)
        if choice == 0:
            side.pool.release(lane.argument)
        elif choice == 1:
            side.pool.compact()
        elif choice == 2:
            side.pool.resize_cache(self.random.choice([None, None, 8 * MIB]))
        elif choice == 3:
            with contextlib.suppress(ValueError):  # it may be below what is in use
                side.pool.limit = self.random.choice([64, 128, 128]) * MIB
        else:
            lane.synchronize()

    def ordinary_step(self):
        side = self.random.choice(self.sides)
        if self.chance(0.03):
            self.disturb(side)
        elif self.chance(len(side.live) / 100):
            self.read_back_and_drop(side)
        else:
            self.allocate(side)
        self.destroy_finished_lanes()

    def graph_step(self):
        side = self.random.choice(self.sides)
        if len(side.families) < 2 and (not side.families or self.chance(0.05)):
            side.families.append(GraphFamily(self, side))
        family = self.random.choice(side.families)
        if not family.graphs or (len(family.graphs) < 3 and self.chance(0.2)):
            family.capture()
            self.counts["captured"] += 1
        elif self.chance(0.08):
            side.families.remove(family)
            family.release()
            self.counts["released"] += 1
        else:
            family.replay()
            self.counts["replayed"] += 1

    def verify(self):
        lanes = [lane for side in self.sides for lane in side.lanes]
        for lane in self.random.sample(lanes, len(lanes)):
            lane.synchronize()
        for side in self.sides:
            witness.synchronize(side.device.id)
            side.pool.check()
        self.samples.verify()

    def verify_if_nearly_full(self):
        if self.samples.room < 3000:
            self.verify()

    def finish(self):
        for side in self.sides:
            while side.families:
                side.families.pop().release()
            while side.live:
                self.read_back_and_drop(side)
                self.verify_if_nearly_full()
        self.verify()
        self.destroy_finished_lanes()
        for side in self.sides:
            side.pool.release()
            assert side.pool.stats()[:3] == (0, 0, 0)

    def run(self, operations):
        """Returns how often each kind of thing happened."""
        for _ in range(operations):
            if self.chance(0.04):
                self.graph_step()
            else:
                self.ordinary_step()
            self.verify_if_nearly_full()
        self.finish()
        assert self.counts["refused"] < self.counts["allocated"] / 20
        return self.counts


if __name__ == "__main__":
    for seed in sys.argv[2:]:
        print(seed, dict(Exercise(int(seed)).run(int(sys.argv[1]))), flush=True)
