"""An mbarrier's phases, and the checks that each arrival, copy and wait can fall in only one of them."""

import numpy as np

from fxfuser.language.semantics import Array
from fxfuser.runtime.emulator.memory import NEVER
from fxfuser.runtime.emulator.vector_clocks import VectorClocks
from fxfuser.runtime.faults import KernelFault


class Mbarrier:
    """One mbarrier in one block. It is also the agent of the TMA loads that count towards it.

    A copy's bytes come at once here. That hides no race, since only a wait for their phase makes them known.
    """

    def __init__(self, name: str, block: int, creator: int, arrivals: int, clock: VectorClocks) -> None:
        self.name, self.block, self._clock = f"{name} of block {block}", block, clock
        self._creator, self._arrivals = creator, arrivals
        self.agent = clock.new_agent(f"a TMA load that counts towards {self.name}")
        self.created_at, self.last_copy_at = NEVER, 0
        self._ended_at: list[int] = []
        self._released = self._gathered = np.zeros(0, np.int32)
        self._start_phase()

    def _start_phase(self) -> None:
        self._missing_arrivals, self._missing_bytes = self._arrivals, 0
        self._released, self._gathered = self._gathered, np.zeros(0, np.int32)
        self._waits: list[tuple[Array, int]] = []

    @property
    def phase(self) -> int:
        return len(self._ended_at)

    def lacks(self) -> str:
        return f"{self._missing_arrivals} of {self._arrivals} arrivals and {max(0, self._missing_bytes)} bytes"

    def _known_phases(self, threads: Array) -> Array:
        """The phase that each of `threads` knows this mbarrier to have reached."""
        clock = self._clock
        if not (is_made := clock.known(self._creator, threads) >= self.created_at).all():
            user = clock.describe(threads[np.argmin(is_made)])
            kind = "barrier" if threads[0] // clock.threads == self.block else "cluster_barrier"
            raise KernelFault(f"race: {user} uses the mbarrier {self.name} with no {kind} after its creation")
        return np.searchsorted(self._ended_at, clock.known(self.agent, threads), side="right")

    def _first_unaware(self, threads: Array) -> str | None:
        """Names a thread whose update might as well have fallen in the phase before this one."""
        is_unaware = self._known_phases(threads) < self.phase
        return self._clock.describe(threads[np.argmax(is_unaware)]) if is_unaware.any() else None

    def arrive(self, threads: Array, expected_bytes: int = 0) -> None:
        # A producer or consumer that has missed a wait shows here first, by getting a phase ahead.
        missed_wait = "refilled while in use" if expected_bytes else "read before it is full"
        if unaware := self._first_unaware(threads):
            raise KernelFault(
                f"too many arrivals at {self.name}, or its stage is {missed_wait}: phase {self.phase - 1} has its "
                f"{self._arrivals}, and {unaware} arrives with no wait for its end"
            )
        if len(threads) > self._missing_arrivals:
            raise KernelFault(
                f"too many arrivals at {self.name}, or its stage is {missed_wait}: phase {self.phase} lacks "
                f"{self.lacks()}, and gets {len(threads)}, the first from {self._clock.describe(threads[0])}"
            )
        self._missing_arrivals -= len(threads)
        self._missing_bytes += expected_bytes * len(threads)
        self._update(threads)

    def deliver(self, thread: int, count: int) -> None:
        """Counts the bytes of a copy that `thread` has just started."""
        if unaware := self._first_unaware(np.array([thread])):
            raise KernelFault(
                f"more bytes than expected at {self.name}: phase {self.phase - 1} has all its own, "
                f"and {unaware} starts a copy with no wait for its end"
            )
        self._missing_bytes -= count
        self.last_copy_at = self._clock.now
        self._update(np.array([thread]))

    def _update(self, threads: Array) -> None:
        """Adds what `threads` have done to this phase, and ends it if it lacks nothing."""
        clock = self._clock
        clock.tick()
        vector, count = clock.release(threads), len(self._gathered)
        vector[:count] = np.maximum(vector[:count], self._gathered)
        self._gathered = vector
        if self._missing_arrivals or self._missing_bytes > 0:
            return
        if self._missing_bytes:
            raise KernelFault(f"more bytes than expected at {self.name}: {-self._missing_bytes} in phase {self.phase}")
        for waiters, when in self._waits:
            # A warpgroup keeps together, so one thread that has gone on speaks for all.
            if not clock.covers(vector, waiters, when).any():
                raise self._overtaken(waiters, self.phase)
        clock.stamp(vector, self.agent)
        self._ended_at.append(clock.now)
        self._start_phase()

    def _overtaken(self, threads: Array, phase: int) -> KernelFault:
        return KernelFault(
            f"race: nothing orders the wait for parity {1 - phase % 2} in {self._clock.describe(threads[0])} with the "
            f"end of phase {phase} of {self.name}: it passes too early, so that a stage is read before it is full or "
            "refilled while in use, or it comes too late, which is a deadlock"
        )

    def passing_phase(self, threads: Array, parity: int) -> int:
        """The first phase in which a wait passes, of those that it may meet for all that `threads` know."""
        known = int(self._known_phases(threads).min())
        return known + (known % 2 == parity)

    def finish_wait(self, threads: Array, phase: int) -> None:
        if self.phase > phase:
            raise self._overtaken(threads, phase)
        self._clock.acquire(threads, self._released)
        self._waits.append((threads, self._clock.tick()))
