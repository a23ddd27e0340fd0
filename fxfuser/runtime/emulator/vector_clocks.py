"""Happens-before for kernels whose warpgroups run side by side, so that a race shows in whatever order they ran.

An *agent* makes accesses. It is a thread, or something that works behind a thread's back and finishes in order: a
warp's `wgmma` calls, a thread's TMA stores, or the TMA loads that count towards one mbarrier.
"""

import bisect

import numpy as np

from fxfuser.language.hopper import WARPGROUP
from fxfuser.language.semantics import Array
from fxfuser.runtime.emulator.memory import NEVER, Clock

_SPARE_COLUMNS = 64


class VectorClocks(Clock):
    """Gives each thread of the running cluster a vector: for each agent, up to when it knows its accesses are complete.

    A vector's columns are the grid's blocks, one that stays zero, the cluster's threads, and its other agents. A
    block's column stands for all its threads. It is all that a ticket hands on, and all that outlives the cluster.
    """

    def __init__(self, blocks: int, threads: int, cluster: int) -> None:
        super().__init__(blocks, threads, cluster)
        self._blocks, self._thread_count = blocks, blocks * threads
        self._lasting_columns = np.arange(self._thread_count, dtype=np.int32) // threads
        self._columns = self._lasting_columns.copy()
        self._agent_names: list[str] = []
        self._counters: dict[int, Array] = {}

    def start_cluster(self, first_block: int) -> None:
        count = self.cluster * self.threads
        self._first, self._used_columns = first_block * self.threads, self._blocks + 1 + count
        self._columns = self._lasting_columns.copy()
        self._columns[self._first : self._first + count] = np.arange(self._blocks + 1, self._used_columns)
        self._vectors = np.zeros((count, self._used_columns + _SPARE_COLUMNS), np.int32)
        # For each thread: what its last fence has released, and what its next will acquire.
        self._fenced, self._seen = np.zeros((2, count, self._blocks), np.int32)
        self._proxy_fences: dict[int, list[int]] = {}

    def tick(self) -> int:
        self.now += 1
        return self.now

    def new_agent(self, name: str) -> int:
        if self._used_columns == self._vectors.shape[1]:
            self._vectors = np.pad(self._vectors, ((0, 0), (0, _SPARE_COLUMNS)))
        self._lasting_columns = np.append(self._lasting_columns, np.int32(self._blocks))
        self._columns = np.append(self._columns, np.int32(self._used_columns))
        self._used_columns += 1
        self._agent_names.append(name)
        return len(self._columns) - 1

    def is_thread(self, agents: Array) -> Array:
        return agents < self._thread_count

    def describe(self, thread: int) -> str:
        """Names an agent."""
        is_thread = thread < self._thread_count
        return super().describe(thread) if is_thread else self._agent_names[thread - self._thread_count]

    def known(self, agents: Array | int, threads: Array) -> Array:
        """Up to when `threads` know the accesses of `agents` to be complete, without regard to program order."""
        return self._vectors[threads - self._first, self._columns[agents]]

    def ordered(self, earlier: Array, when: Array | int, later: Array) -> Array:
        safe = (self.known(earlier, later) >= when) | ((earlier == later) & (when != NEVER))
        if safe.all():
            return safe
        return safe | (self._vectors[later - self._first, self._lasting_columns[earlier]] >= when)

    def _rows(self, threads: Array) -> slice | Array:
        """The rows of distinct, rising threads. A slice saves a copy."""
        low, high = threads[0] - self._first, threads[-1] - self._first + 1
        return slice(low, high) if high - low == len(threads) else threads - self._first

    def known_to_all(self, threads: Array) -> Array:
        """The vector of what each one of `threads` knows."""
        return self.release(threads) if len(threads) == 1 else self._vectors[self._rows(threads)].min(axis=0)

    def covers(self, vector: Array, agents: Array, when: Array | int) -> Array:
        """Whether `vector`, which is newer than all those agents, knows what they did at `when`."""
        return np.maximum(vector[self._columns[agents]], vector[self._lasting_columns[agents]]) >= when

    def release(self, threads: Array) -> Array:
        """The vector of all that `threads` know and have done."""
        vector = self._vectors[self._rows(threads)].max(axis=0)
        vector[self._columns[threads]] = self.now
        return vector

    def acquire(self, threads: Array, vector: Array) -> None:
        rows = self._rows(threads)
        self._vectors[rows, : len(vector)] = np.maximum(self._vectors[rows, : len(vector)], vector)

    def stamp(self, vector: Array, agent: int) -> None:
        """Adds to `vector` that all that `agent` has started is complete."""
        vector[self._columns[agent]] = self.now

    def learn(self, threads: Array, agents: Array | int, when: int) -> None:
        """Records that each of `threads` has waited for what its agent started up to `when`."""
        self._vectors[threads - self._first, self._columns[agents]] = np.maximum(self.known(agents, threads), when)

    def synchronize(self, threads: Array) -> None:
        self._vectors[self._rows(threads)] = self.release(threads)

    def threads_of(self, blocks: Array) -> Array:
        return (blocks[:, None] * self.threads + np.arange(self.threads)).ravel()

    def barrier(self, blocks: Array) -> None:
        """Orders the accesses of all the threads of `blocks`, which are one block or the whole cluster."""
        threads = self.threads_of(blocks)
        self._vectors[threads[0] - self._first, blocks] = self.now
        self.synchronize(threads)

    def fence(self, threads: Array) -> None:
        rows = threads - self._first
        self._fenced[rows] = np.maximum(self._vectors[rows, : self._blocks], self._seen[rows])
        self._vectors[rows, : self._blocks] = self._fenced[rows]

    def ticket(self, thread: int, counter: int) -> None:
        self.see_counter(np.array([thread]), np.array([counter]))
        self._counters[counter] = np.maximum(self._counters.get(counter, 0), self._fenced[thread - self._first])

    def see_counter(self, threads: Array, counters: Array) -> None:
        for row, counter in zip(threads - self._first, counters, strict=True):
            self._seen[row] = np.maximum(self._seen[row], self._counters.get(counter, 0))

    def fence_async_proxy(self, threads: Array) -> None:
        """Records a proxy fence in all the threads of one warpgroup."""
        self._proxy_fences.setdefault(int(threads[0]) // WARPGROUP, []).append(self.tick())

    def next_proxy_fence(self, threads: Array, when: Array) -> Array:
        """The time of the first proxy fence in each of `threads` after its store at `when`."""
        times, first, inverse = np.unique(when, return_index=True, return_inverse=True)
        found = []
        for time, thread in zip(times, threads[first], strict=True):  # One warpgroup runs at a time.
            fences = self._proxy_fences.get(thread // WARPGROUP, [])
            position = bisect.bisect(fences, time)
            found.append(fences[position] if position < len(fences) else NEVER)
        return np.array(found)[inverse]
