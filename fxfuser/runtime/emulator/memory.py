"""Memory that checks its accesses: bounds, alignment, and races between threads.

The emulator runs threads in lock-step, which hides races. So each element remembers who last wrote
it, who has read it since, and when. Two accesses, one of them a write, must be ordered.
"""

from dataclasses import dataclass

import numpy as np

from fxfuser.language.primitives import NO_KEY, WARP, PointerType
from fxfuser.language.semantics import Array
from fxfuser.runtime.faults import KernelFault, bad_access, out_of_bounds, thread_name

_NOBODY, _ANYBODY = -1, -2
NEVER = int(np.iinfo(np.int32).max)
"""A time that nothing comes after, as that of a copy's write until it has been waited for."""
_COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class Clock:
    """Records the barriers, fences and tickets that order a launch's accesses. Threads are numbered across the grid.

    As in the PTX memory model, one block hands data to another only by this chain: a barrier, and then a fence and a
    ticket in one thread; in the other block, a later look at that counter and a fence in one thread, and a barrier.
    """

    def __init__(self, blocks: int, threads: int, cluster: int) -> None:
        if blocks % cluster:
            raise KernelFault(f"{blocks} blocks do not make whole clusters of {cluster}")
        self.threads, self.cluster = threads, cluster
        self.now = 1
        self._barrier = np.zeros(blocks, np.int64)
        self._cluster_barrier = np.zeros(blocks, np.int64)
        self._has_met = np.zeros(blocks, np.bool_)
        self._barrier_before_fence = np.zeros(blocks * threads, np.int32)
        self._released = np.zeros(blocks, np.int64)
        self._ticket_time = np.zeros(blocks, np.int64)
        self._counter_seen = np.zeros(blocks, np.int64)
        self._counter = np.full(blocks, _NOBODY)
        self._observer = np.full(blocks, _NOBODY)
        # A block's `_counter_seen`, once its observer has fenced, and once a barrier has followed that.
        self._acquired_by_observer = np.zeros(blocks, np.int64)
        self._acquired = np.zeros(blocks, np.int64)

    def _tick(self) -> int:
        self.now += 2
        return self.now - 1

    def barrier(self, blocks: Array) -> None:
        self._barrier[blocks] = self._tick()
        self._acquired[blocks] = self._acquired_by_observer[blocks]

    def last_barrier(self, blocks: Array) -> Array:
        return self._barrier[blocks]

    def meet_cluster(self, blocks: Array) -> None:
        if (np.unique(blocks // self.cluster, return_counts=True)[1] != self.cluster).any():
            raise KernelFault("deadlock: only some blocks of a cluster reach its barrier")
        self._has_met[blocks] = True

    def cluster_barrier(self, blocks: Array) -> None:
        self.meet_cluster(blocks)
        self.barrier(blocks)
        self._cluster_barrier[blocks] = self._barrier[blocks]

    def peers(self, threads: Array, ranks: Array) -> Array:
        """The blocks of those ranks, in the clusters of those threads."""
        blocks = threads // self.threads
        if (ranks >= self.cluster).any():
            raise KernelFault(f"a cluster of {self.cluster} has no block {ranks.max()}")
        if not self._has_met[blocks].all():
            raise KernelFault("race: a send to a block that may not have started")
        return blocks - blocks % self.cluster + ranks

    def fence(self, threads: Array) -> None:
        blocks = threads // self.threads
        self._barrier_before_fence[threads] = self._barrier[blocks]
        observing = blocks[self._observer[blocks] == threads]
        self._acquired_by_observer[observing] = self._counter_seen[observing]

    def ticket(self, thread: int, counter: int) -> None:
        block = thread // self.threads
        self._released[block] = self._barrier_before_fence[thread]
        self._ticket_time[block] = self._counter_seen[block] = self._tick()
        self._counter[block], self._observer[block] = counter, thread
        self._acquired[block] = self._acquired_by_observer[block] = 0

    def see_counter(self, threads: Array, counters: Array) -> None:
        """Records that these threads found all tickets taken, which orders accesses as taking the last one does."""
        threads = threads[self._counter[threads // self.threads] == counters]
        blocks = threads // self.threads
        self._counter_seen[blocks], self._observer[blocks] = self._tick(), threads

    def ordered(self, earlier: Array, when: Array, later: Array) -> Array:
        """Whether what the threads `earlier` did at `when` is sure to be complete for `later` now."""
        before, after = earlier // self.threads, later // self.threads
        safe = (earlier == _NOBODY) | (earlier == later) | ((before == after) & (when < self._barrier[after]))
        if safe.all():
            return safe
        safe |= (before // self.cluster == after // self.cluster) & (when < self._cluster_barrier[after])
        released = (when < self._released[before]) & (self._counter[before] == self._counter[after])
        return safe | (released & (earlier != _ANYBODY) & (self._ticket_time[before] < self._acquired[after]))

    def describe(self, thread: int) -> str:
        return "a scatter" if thread == _ANYBODY else thread_name(*divmod(int(thread), self.threads))


@dataclass(frozen=True)
class Access:
    """The live elements of one load or store, flattened, each with the thread that touches it."""

    elements: Array
    threads: Array
    owners: Array | None = None
    """The block whose shared memory each element goes to, if that is not its thread's own."""


class Memory:
    """A tensor's elements, or a shared buffer with `extent` elements for each block."""

    def __init__(self, name: str, type: PointerType, data: Array, extent: int, clock: Clock) -> None:
        self.name, self.type, self.data, self.extent, self.clock = name, type, data, extent, clock
        self.touched: dict[str, Array] = {}
        self._start_history(len(data) if type.writable else 0)

    def _start_history(self, length: int) -> None:
        self._writer, self._first_reader, self._last_reader = np.full((3, length), _NOBODY, np.int32)
        self._written_at, self._read_at = np.zeros((2, length), np.int32)

    def _refuse(self, problem: str, is_bad: Array, access: Access, detail: str = "") -> None:
        if is_bad.any():
            first = int(np.argmax(is_bad))
            who = self.clock.describe(access.threads[first])
            raise bad_access(problem, self.name, access.elements[first], who, detail)

    def check_alignment(self, starts: Access, width: int) -> None:
        size = self.type.vector_bytes(width)
        # A CPU tensor mapped from a file may lie off its element size. On a GPU none can, so that is ignored.
        origin = 0 if self.type.shared else self.data.ctypes.data // self.data.itemsize
        misaligned = (origin + starts.elements) * self.data.itemsize % size != 0
        self._refuse(f"misaligned {size}-byte access to", misaligned, starts)

    def check_bounds(self, primitive: str, access: Access) -> None:
        outside = (access.elements < 0) | (access.elements >= self.extent)
        if outside.any():
            first = int(np.argmax(outside))
            thread = self.clock.describe(access.threads[first])
            raise out_of_bounds(primitive, self.name, access.elements[first], self.extent, thread)

    def _locate(self, verb: str, access: Access) -> Array:
        if verb in self.touched:
            self.touched[verb][access.elements] = True
        if self.type.shared:
            owners = access.threads // self.clock.threads if access.owners is None else access.owners
            return access.elements + owners % (len(self.data) // self.extent) * self.extent
        return access.elements

    def _check_order(self, verb: str, access: Access, other: Array, when: Array, other_verb: str) -> None:
        self._refuse(f"race: {verb} of", when == NEVER, access, " comes before the wait for its copy")
        racing = ~self.clock.ordered(other, when, access.threads)
        if self.type.shared:  # Only its own block scatters here, so a barrier ends that.
            racing &= (other != _ANYBODY) | (when > self.clock.last_barrier(access.threads // self.clock.threads))
        if racing.any():
            rival = self.clock.describe(other[np.argmax(racing)])
            self._refuse(f"race: {verb} of", racing, access, f" has no barrier after the {other_verb} in {rival}")

    def read(self, access: Access) -> Array:
        places, threads = self._locate("load", access), access.threads
        if self.type.writable:
            writers = self._writer[places]
            if self.type.shared:
                self._refuse("load of uninitialised", writers == _NOBODY, access)
            self._check_order("load", access, writers, self._written_at[places], "store")
            # The lowest and highest reader stand for all. Readers already ordered before this one are dropped.
            settled = self._readers_ordered(places, threads)
            self._first_reader[places[settled]] = self._last_reader[places[settled]] = threads[settled]
            np.minimum.at(self._first_reader, places, threads)
            np.maximum.at(self._last_reader, places, threads)
            self._read_at[places] = self.clock.now
        return self.data[places]

    def _readers_ordered(self, places: Array, threads: Array) -> Array:
        when = self._read_at[places]
        first, last = self._first_reader[places], self._last_reader[places]
        return self.clock.ordered(first, when, threads) & self.clock.ordered(last, when, threads)

    def write(self, access: Access, values: Array) -> None:
        places = self._locate("store", access)
        self._check_order("store", access, self._writer[places], self._written_at[places], "store")
        for readers in (self._first_reader, self._last_reader):
            self._check_order("store", access, readers[places], self._read_at[places], "load")
        self._writer[places], self._written_at[places] = access.threads, self.clock.now
        # Where two threads store one element in this very access, only one is now on record.
        self._check_order("store", access, self._writer[places], self._written_at[places], "store")
        self.data[places] = values

    def give_way(self, blocks: Array) -> None:
        """Gives this buffer's bytes to another that these blocks declare. All that they did here must be complete."""
        owners = np.repeat(blocks, self.extent)
        access = Access(np.tile(np.arange(self.extent), len(blocks)), owners * self.clock.threads)
        places = self._locate("reuse", access)
        busy = np.maximum(self._written_at[places], self._read_at[places]) > self.clock.last_barrier(owners)
        self._refuse("race: reuse of", busy, access, " has no barrier after its last use")
        self._writer[places] = _NOBODY

    def start_copy(self, access: Access, values: Array) -> Array:
        """Starts an asynchronous copy, and returns its places, which nobody may touch until `finish_copy`."""
        self.write(access, values)
        self._written_at[places := self._locate("store", access)] = NEVER
        return places

    def finish_copy(self, places: Array) -> None:
        self._written_at[places] = self.clock.now

    def _collide(self, verb: str, access: Access) -> Array:
        """The places of accesses that may meet one another. A plain access beside them is a race, in any thread."""
        places = self._locate("store", access)
        if self.type.shared:
            self._refuse(f"{verb} of uninitialised", self._writer[places] == _NOBODY, access)
        writers = np.where(self._writer[places] == _ANYBODY, _NOBODY, self._writer[places])
        self._check_order(verb, access, writers, self._written_at[places], "store")
        for readers in (self._first_reader, self._last_reader):
            self._check_order(verb, access, readers[places], self._read_at[places], "load")
        self._writer[places], self._written_at[places] = _ANYBODY, self.clock.now
        return places

    def scatter(self, kind: str, access: Access, values: Array) -> None:
        places = self._collide("scatter", access)
        if kind == "assign":
            self.data[places] = values
        else:
            _COMBINERS[kind].at(self.data, places, values)

    def claim(self, askers: "Memory", access: Access, keys: Array) -> Array:
        """Has each key ask for its slot, one thread after another, and tells whether it owns the slot by then."""
        slots, asked = self._collide("claim", access), askers._collide("claim", access)
        asking = np.flatnonzero(self.data[slots] == NO_KEY)
        asking = asking[np.argsort(slots[asking], kind="stable")]
        requests = (keys * WARP + (access.threads % self.clock.threads // WARP).astype(keys.dtype))[asking]
        earlier = askers.data[asked[asking]]
        follows = np.flatnonzero(np.diff(slots[asking]) == 0)
        earlier[follows + 1] = requests[follows]
        askers.data[asked[asking]] = requests
        again = asking[(earlier != requests) & (earlier // WARP == requests // WARP)]
        taken, first = np.unique(slots[again], return_index=True)
        self.data[taken] = keys[again[first]]
        since = np.zeros(len(self.data), np.intp)
        since[taken] = again[first]
        return (self.data[slots] == keys) & (np.arange(len(keys)) >= since[slots])

    def take_ticket(self, access: Access, tickets: int) -> Array:
        places = self._locate("atomic", access)
        taken = np.empty(len(places), np.uint32)
        for position, (place, thread) in enumerate(zip(places, access.threads, strict=True)):
            taken[position] = self.data[place]
            self.data[place] = 0 if taken[position] >= tickets - 1 else taken[position] + 1
            self.clock.ticket(thread, self.data.ctypes.data + 4 * int(place))
        return taken

    def all_taken(self, access: Access) -> Array:
        places = self._locate("atomic", access)
        answers = self.data[places] == 0
        self.clock.see_counter(access.threads[answers], self.data.ctypes.data + 4 * places[answers])
        return answers
