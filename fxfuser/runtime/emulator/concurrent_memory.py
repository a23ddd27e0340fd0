"""Memory that finds races by vector clocks, between threads, TMA and `wgmma`.

Each element remembers its last writer. Reads go in a log, a whole access at a time, until a write replaces them.
"""

from typing import NamedTuple

import numpy as np

from fxfuser.language.semantics import Array
from fxfuser.runtime.emulator.memory import NEVER, Access, Memory
from fxfuser.runtime.emulator.vector_clocks import VectorClocks
from fxfuser.runtime.faults import KernelFault, bad_access

Places = slice | Array
"""Elements of one buffer. A whole tile is a slice, which NumPy handles much faster."""
_UNTOUCHED = -1


class _Use(NamedTuple):
    """A read or a scatter, between elements `low` and `high`. Several agents may use one element at once."""

    verb: str
    places: Places
    low: int
    high: int
    agents: Array
    when: int
    is_tile: bool
    """If so, all of `agents` use every place. If not, each place has its own."""


def _span(places: Places) -> tuple[int, int]:
    return (places.start, places.stop) if isinstance(places, slice) else (int(places.min()), int(places.max()) + 1)


def _listed(places: Places) -> Array:
    return np.arange(places.start, places.stop) if isinstance(places, slice) else places


class ConcurrentMemory(Memory):
    """A tensor's elements, or one block's buffer of shared memory."""

    clock: VectorClocks
    first_byte: int | None = None
    """Where it lies in dynamic shared memory."""

    def _start_history(self, length: int) -> None:
        self.peers = [self]
        """This buffer in each block of the cluster."""
        self.overlapping: list[ConcurrentMemory] = []
        self._writer, self._written_at = np.zeros((2, length), np.int32)
        self._is_initialised = np.full(length, not self.type.shared)
        self._accessor = np.full(length, _UNTOUCHED, np.int32)
        self._reads: list[_Use] = []
        self._scatters: list[_Use] = []

    def _fault(self, problem: str, element: int, thread: int, detail: str) -> KernelFault:
        return bad_access(problem, self.name, element, self.clock.describe(thread), detail)

    def _race(self, verb: str, element: int, thread: int, other_verb: str, agent: int) -> KernelFault:
        is_thread = self.clock.is_thread(np.array(agent))
        rival = f"the {other_verb} in " * bool(is_thread) + self.clock.describe(agent)
        if is_thread and not (self.type.shared and verb in ("tma_load", "tma_multicast")):
            detail = f" has no barrier after {rival}"
        elif not self.type.shared:
            detail = f" meets {rival}"
        elif verb in ("load", "tma_store") or verb.startswith("wgmma"):
            detail = f": the tile is read before it is full, with no wait for {rival}"
        else:
            detail = f": the tile is refilled while in use, with no wait for {rival}"
        return self._fault(f"race: {verb} of", element, thread, detail)

    def _check_writers(self, verb: str, elements: Array, threads: Array, is_safe: Array) -> None:
        if is_safe.all():
            return
        first = int(np.argmin(is_safe))
        element, thread = elements[first], threads[first % len(threads)]
        if self.type.shared and self._written_at[element] == NEVER:
            raise self._fault(f"race: {verb} of", element, thread, " comes before the wait for its copy")
        raise self._race(verb, element, thread, "store", self._writer[element])

    def _follow_writers(self, verb: str, elements: Array, threads: Array) -> None:
        is_safe = self.clock.ordered(self._writer[elements], self._written_at[elements], threads)
        self._check_writers(verb, elements, threads, is_safe)

    def _run_starts(self, places: Places) -> Array:
        """One element for each run of `places` that one agent wrote at one time."""
        writers, times = self._writer[places], self._written_at[places]
        starts = np.append(0, np.flatnonzero((writers[1:] != writers[:-1]) | (times[1:] != times[:-1])) + 1)
        return starts + places.start if isinstance(places, slice) else places[starts]

    def _follow_uses(self, log: list[_Use], verb: str, places: Places, threads: Array) -> list[_Use]:
        """Checks that an access comes after the uses that it meets. Returns the parts of `log` that it does not."""
        if not log:
            return log
        (low, high), kept = _span(places), []
        self._accessor[places] = threads
        for use in log:
            if use.high <= low or high <= use.low:
                kept.append(use)
                continue
            accessors = self._accessor[use.places]
            is_met = accessors != _UNTOUCHED
            if is_met.any():
                self._follow_use(use, verb, accessors, is_met)
            if not is_met.all():
                rest, agents = _listed(use.places)[~is_met], use.agents if use.is_tile else use.agents[~is_met]
                kept.append(_Use(use.verb, rest, *_span(rest), agents, use.when, use.is_tile))
        self._accessor[places] = _UNTOUCHED
        return kept

    def _follow_use(self, use: _Use, verb: str, accessors: Array, is_met: Array) -> None:
        if use.is_tile:
            met = np.flatnonzero(is_met & np.append(True, accessors[1:] != accessors[:-1]))
            met, agents = np.repeat(met, len(use.agents)), np.tile(use.agents, len(met))
        else:
            met = np.flatnonzero(is_met)
            agents = use.agents[met]
        is_safe = self.clock.ordered(agents, use.when, accessors[met])
        if not is_safe.all():
            first = int(np.argmin(is_safe))
            raise self._race(verb, _listed(use.places)[met[first]], accessors[met[first]], use.verb, agents[first])

    def _require_initialised(self, verb: str, places: Places, threads: Array, detail: str = "") -> None:
        if not (is_initialised := self._is_initialised[places]).all():
            first = int(np.argmin(is_initialised))
            raise self._fault(f"{verb} of uninitialised", _listed(places)[first], threads[first % len(threads)], detail)

    def read(self, access: Access) -> Array:
        places, threads = self._locate("load", access), access.threads
        if self.type.writable and len(places):
            self._require_initialised("load", places, threads)
            self._follow_writers("load", places, threads)
            self._follow_uses(self._scatters, "load", places, threads)
            self._reads.append(_Use("load", places, *_span(places), threads, self.clock.tick(), is_tile=False))
        return self.data[places]

    def read_tile(self, verb: str, places: Places, threads: Array, agents: Array) -> None:
        """Records that `threads` together have `agents` start to read `places` through the async proxy."""
        if "load" in self.touched:
            self.touched["load"][places] = True
        if not self.type.writable:
            return
        clock, starts, known = self.clock, self._run_starts(places), self.clock.known_to_all(threads)
        self._require_initialised(verb, places, threads[:1], ": the tile is read before it is full")
        writers, times = self._writer[starts], self._written_at[starts]
        self._check_writers(verb, starts, threads[:1], clock.covers(known, writers, times))
        self._follow_uses(self._scatters, verb, places, threads[:1])
        if (is_stored := clock.is_thread(writers) & (times > 0)).any():
            starts, writers, times = starts[is_stored], writers[is_stored], times[is_stored]
            # The fence covers only shared memory.
            is_fenced = clock.covers(known, writers, clock.next_proxy_fence(writers, times)) & self.type.shared
            if not is_fenced.all():
                first = int(np.argmin(is_fenced))
                remedy = "needs fence_async_proxy there, and then a barrier" if self.type.shared else "is not for TMA"
                detail = f": the store in {clock.describe(writers[first])} {remedy}"
                raise self._fault(f"missing proxy fence: {verb} of", starts[first], threads[0], detail)
        self._reads.append(_Use(verb, places, *_span(places), agents, clock.tick(), is_tile=True))

    def _replace(self, verb: str, places: Places, threads: Array, agents: Array | int, when: int) -> None:
        """Checks and records a write. `threads` has one for each place, or one for all."""
        self._follow_writers(verb, self._run_starts(places) if len(threads) == 1 else _listed(places), threads)
        self._reads = self._follow_uses(self._reads, verb, places, threads)
        self._scatters = self._follow_uses(self._scatters, verb, places, threads)
        self._writer[places], self._written_at[places] = agents, when

    def _aliases(self, places: Places) -> list[tuple["ConcurrentMemory", Array, Array]]:
        """Each other buffer on the bytes of `places`, its elements there, and the position in `places` of each."""
        found, size = [], self.data.itemsize
        for other in self.overlapping:
            assert self.first_byte is not None and other.first_byte is not None
            parts = np.arange(0, size, min(size, other.data.itemsize))
            elements = (_listed(places)[:, None] * size + parts + self.first_byte - other.first_byte).ravel()
            elements //= other.data.itemsize
            if len(inside := np.flatnonzero((elements >= 0) & (elements < other.extent))):
                found.append((other, elements[inside], inside // len(parts)))
        return found

    def _write(self, verb: str, places: Places, threads: Array, agents: Array, when: int) -> None:
        self._replace(verb, places, threads, agents, when)
        self._is_initialised[places] = True
        for other, elements, sources in self._aliases(places):
            other._replace(verb, elements, threads[sources % len(threads)], agents[sources % len(agents)], when)
            other._is_initialised[elements] = False

    def write(self, access: Access, values: Array) -> None:
        if not len(places := self._locate("store", access)):
            return
        self._write("store", places, access.threads, access.threads, self.clock.tick())
        # Where two threads store one element in this very access, only one is now on record.
        self._check_writers("store", places, access.threads, self._writer[places] == access.threads)
        self.data[places] = values

    def write_tile(self, verb: str, places: Places, thread: int, agent: int, values: Array) -> None:
        """Has `thread` start a TMA copy to `places`. In global memory, nothing orders it with another store."""
        if "store" in self.touched:
            self.touched["store"][places] = True
        if not self.type.shared and (is_stored := self._written_at[places] > 0).any():
            element = _listed(places)[np.argmax(is_stored)]
            detail = f" is stored twice, first by {self.clock.describe(self._writer[element])}"
            raise self._fault(f"race: {verb} of", element, thread, detail)
        when = self.clock.tick() if self.type.shared else NEVER
        self._write(verb, places, np.array([thread]), np.array([agent]), when)
        self.data[places] = values

    def _collide(self, verb: str, access: Access) -> Array:
        places, threads = self._locate("store", access), access.threads
        if len(places):
            self._require_initialised(verb, places, threads)
            self._follow_writers(verb, places, threads)
            self._follow_uses(self._reads, verb, places, threads)
            self._scatters.append(_Use(verb, places, *_span(places), threads, self.clock.tick(), is_tile=False))
        return places

    def finish_copy(self, places: Array) -> None:
        self._written_at[places] = self.clock.tick()
