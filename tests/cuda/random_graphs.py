"""The random test's captures and replays."""

import contextlib
from ctypes import c_size_t, c_uint, c_void_p
from typing import NamedTuple

import witness
from random_blocks import SAMPLE, Block, Samples, c_function

import vmmem
from vmmem.native.binding import call_for_pointer

GRAPH_ROWS, MOST_SPOTS = 256, 65


_create = c_function("vmmem_graph_memory_create", c_void_p, c_void_p)
_begin = c_function("vmmem_graph_memory_begin", c_void_p, c_void_p)
_end = c_function("vmmem_graph_memory_end", c_void_p, c_void_p)
_alloc = c_function(
    "vmmem_graph_memory_alloc", c_void_p, c_size_t, c_size_t, c_uint, c_void_p, c_void_p
)
_release = c_function("vmmem_graph_memory_release", c_void_p)


class FrameworkGraphMemory:
    """As a framework uses it: captures are only announced, and a release does not wait."""

    def __init__(self, pool):
        self.handle = call_for_pointer(_create, pool.handle)

    @contextlib.contextmanager
    def use(self, stream):
        _begin(self.handle, None)
        yield
        _end(self.handle, None)

    def alloc(self, *arguments):
        _alloc(self.handle, *arguments)

    def release(self):
        _release(self.handle)


class Capture:
    """Random work that forks, joins and reuses blocks, while other streams carry on as usual."""

    def __init__(self, family, samples, origin):
        self.family, self.exercise, self.side = family, family.exercise, family.side
        self.random = family.random
        self.samples, self.origin = samples, origin
        self.blocks = []

    def some_lane(self):
        lane = self.random.choice(self.family.lanes)
        if lane not in self.side.capturing:
            lane.wait_for(self.origin)
            self.side.capturing.append(lane)
        return lane

    def allocate(self):
        nbytes = int(2 ** self.random.uniform(0, 21))
        alloc = self.family.memory.alloc if self.family.is_framework else None
        if block := self.exercise.new_block(self.side, nbytes, self.some_lane(), alloc):
            self.blocks.append(block)

    def read_and_drop(self):
        block, reader = self.blocks.pop(self.random.randrange(len(self.blocks))), self.some_lane()
        block.share_with(reader)
        self.samples.take(block, reader)
        block.drop()

    def run(self, earlier_block):
        """Returns the blocks that outlive the capture."""
        self.side.capturing.append(self.origin)
        if earlier_block:
            self.samples.take(earlier_block, self.origin)
            earlier_block.drop()
        for _ in range(self.random.randrange(1, 40)):
            chance = self.random.random()
            if chance < 0.2:
                self.exercise.ordinary_step()
            elif chance < 0.25:
                self.some_lane().wait_for(self.some_lane())
            elif chance < 0.25 + len(self.blocks) / 6 and self.samples.room >= MOST_SPOTS:
                self.read_and_drop()
            elif len(self.blocks) < 5:
                self.allocate()
        for lane in self.side.capturing:
            self.origin.wait_for(lane)
        self.side.capturing.clear()
        return self.blocks


class Graph(NamedTuple):
    captured: witness.Graph
    rows: Block  # the memory of its samples
    samples: Samples
    outputs: list


class GraphFamily:
    """Graphs that share one GraphMemory. They may overwrite one another's blocks, so each launch
    waits for the last one, and its results are read before the next."""

    def __init__(self, exercise, side):
        self.exercise, self.random, self.side = exercise, exercise.random, side
        self.is_framework = exercise.chance(0.3)
        self.memory = (FrameworkGraphMemory if self.is_framework else vmmem.GraphMemory)(side.pool)
        self.lanes = side.framework_lanes if self.is_framework else side.own_lanes
        self.graphs, self.last_lane = [], self.lanes[0]

    def continue_on(self, lane):
        lane.wait_for(self.last_lane)
        self.last_lane = lane

    def capture(self):
        origin = self.random.choice(self.lanes)
        rows = self.exercise.new_block(self.side, GRAPH_ROWS * SAMPLE, origin)
        if not rows:
            return
        earlier_block = None if self.is_framework else self.take_earlier_block(origin)
        self.continue_on(origin)
        samples = Samples(rows.memory)
        with self.memory.use(origin.stream), witness.capturing(origin) as captured:
            witness.queue_fill(rows.memory, 0, origin)
            outputs = Capture(self, samples, origin).run(earlier_block)
        self.graphs.append(Graph(captured, rows, samples, outputs))

    def take_earlier_block(self, origin):
        """One for the graph to read. It is dropped in the capture, and must keep its contents."""
        block = self.random.choice(self.side.live) if self.side.live else None
        if not block or block.lane.temporary or block.lane.flags or block is self.side.large:
            return None
        self.side.live.remove(block)
        block.share_with(origin)
        return block

    def replay(self):
        graph, lane = self.random.choice(self.graphs), self.random.choice(self.side.lanes)
        self.continue_on(lane)
        graph.captured.launch(lane)
        self.exercise.samples.take_all(graph.samples, lane)
        for block in graph.outputs:
            self.exercise.samples.take(block, lane)
        # The graph goes on writing an output that was dropped.
        if graph.outputs and self.random.random() < 0.2:
            graph.outputs.pop().drop()

    def release(self):
        """Its last launches may not have run. Outputs that are left become ordinary blocks."""
        self.memory.release()
        for graph in self.graphs:
            graph.captured.destroy()
            for block in [graph.rows, *graph.outputs]:
                block.lane.wait_for(self.last_lane)
                block.fill(self.random.randrange(1, 200))
                self.side.live.append(block)
