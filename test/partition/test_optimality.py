"""The partitioner against an exhaustive search, on random graphs.

The two share the fusion predicate and the byte counts. The search has its own notion of a plan.
"""

import itertools
import math
import os
import random
from collections import defaultdict

import pytest
import torch

from fxfuser.compiler import kernel_rules
from fxfuser.core.passes import PassRunner
from fxfuser.partition import partition
from fxfuser.partition.demand import Demand
from fxfuser.partition.graph import Group, Kind

from support import trace

GRAPHS = int(os.environ.get("FXFUSER_TEST_GRAPHS", "500"))
SIDE = 192
UNARY = [torch.neg, torch.relu, torch.exp, torch.sin, torch.Tensor.half, torch.Tensor.double, lambda x: x * 2]
BINARY = [torch.add, torch.mul, torch.maximum, torch.div]
REDUCTIONS = [lambda x, d=d, f=f: f(x, d, keepdim=True) for d in (0, 1, 0, 1, (0, 1)) for f in (torch.sum, torch.amax)]
CALLS = [lambda x: x.sort(-1).values, lambda x: x.sort(0).values]
VIEWS = [
    torch.t,
    lambda x: x.expand(SIDE, SIDE),
    lambda x: x[:1],
    lambda x: x[:, -1:],
    lambda x: x.unsqueeze(0).squeeze(0),
    lambda x: x.view(x.shape[1], x.shape[0]) if x.is_contiguous() else x,
]
RETURNED_VIEWS = [torch.t, lambda x: x[:, : SIDE // 2], lambda x: x[::2], lambda x: x.diagonal()]


def random_program(seed):
    def program(*inputs):
        rng, values, used = random.Random(seed), list(inputs), set()

        def pick():
            # Recent values make chains; older ones make forks.
            position = rng.randrange(len(values)) if rng.random() < 0.5 else len(values) - 1
            used.add(position)
            return rng.choice(VIEWS)(values[position]) if rng.random() < 0.3 else values[position]

        for _ in range(rng.choice([4, 5, 6, 7, 7, 8, 8, 8])):
            if rng.random() < 0.17:
                values.append(rng.choice(CALLS)(pick()))
            kind = rng.choices([UNARY, BINARY, REDUCTIONS], [3, 4, 3])[0]
            values.append(rng.choice(kind)(*(pick() for _ in range(2 if kind is BINARY else 1))))
        kept = [v for k, v in enumerate(values) if k >= len(inputs) and (k not in used or rng.random() < 0.15)]
        return [rng.choice(RETURNED_VIEWS)(value) if rng.random() < 0.25 else value for value in kept]

    return program


class Search:
    """Tries every way to give each op the kernels that compute it, and the one that stores it."""

    def __init__(self, graph, rules):
        self.rules, self.demand = rules, Demand(graph, rules)
        self.nodes = [n for n in reversed(graph.nodes) if (n.kind is not Kind.VIEW and n.type) or n.kind is Kind.ATEN]
        self.users = defaultdict(list)
        for node in self.nodes:
            for need in node.needs:
                self.users[need].append(node)

    def best(self):
        """The fewest kernels, and the least I/O with that many."""
        for self.count in itertools.count():
            self.least, self.computed_in, self.deadline, self.stores = math.inf, {}, {}, {}
            self.assign(0, 0)
            if self.least < math.inf:
                return self.count, self.least

    def assign(self, position, io):
        if io >= self.least:
            return
        if position == len(self.nodes):
            if not any(self.rules.refusal(group) for group in self.groups()):
                self.least = io
            return
        node = self.nodes[position]
        readers = defaultdict(list)
        for user in self.users[node]:
            for kernel in self.computed_in.get(user, ()):
                readers[kernel].append(user)
        wanted = {kernel: self.demand.used_by(node, ops) for kernel, ops in readers.items()}
        # The last kernel whose results the calls that use this node can wait for.
        last = min([self.count - 1, *(self.deadline[user] for user in self.users[node] if user in self.deadline)])
        if node.kind is not Kind.COMPUTE:
            self.deadline[node] = min([last, *(kernel - 1 for kernel in readers)])
            self.assign(position + 1, io + sum(self.demand.bytes_read(node, part) for part in wanted.values()))
            return
        for size in range(len(wanted), -1, -1):
            for inlined in map(set, itertools.combinations(wanted, size)):
                loaded = {kernel: part for kernel, part in wanted.items() if kernel not in inlined}
                stored = self.demand.exported[node].union(*loaded.values())
                cost = sum(self.demand.bytes_read(node, part) for part in loaded.values())
                cost += self.demand.bytes_written(node, stored)
                for writer in range(min([last, *(kernel - 1 for kernel in loaded)]) + 1) if stored else [None]:
                    self.computed_in[node] = inlined | {writer} - {None}
                    self.stores[node] = writer, stored
                    if len(self.computed_in[node]) == 1 or self.rules.is_cheap(node):
                        self.assign(position + 1, io + cost)

    def groups(self):
        for kernel in range(self.count):
            ops = [node for node in reversed(self.nodes) if kernel in self.computed_in.get(node, ())]
            stores = [(op, self.demand.regions(op, self.stores[op][1])) for op in ops if self.stores[op][0] == kernel]
            if ops:
                yield Group(tuple(ops), tuple(stores))


def io_of(plan, rules):
    """A plan's I/O, counted from its partitions and not taken from the partitioner."""
    demand, total = Demand(plan.graph, rules), 0
    for group in (p.group for p in plan.partitions if p.group):
        assert rules.refusal(group) is None
        for buffer in {base for op in group.ops for base in demand.reads[op]} - set(group.ops):
            total += demand.bytes_read(
                buffer, demand.used_by(buffer, (op for op in group.ops if buffer in demand.reads[op]))
            )
        total += sum(region.numel * op.tensor.dtype.itemsize for op, regions in group.stores for region in regions)
    return total


def compare(seed, disabled=()):
    module = trace(random_program(seed), (SIDE, SIDE), (SIDE, SIDE), (1, SIDE))
    rules = kernel_rules(module)
    plan = partition(module.graph, module, rules, passes=PassRunner(disabled))
    assert sum(node.kind is Kind.COMPUTE for node in plan.graph.nodes) <= 8
    assert io_of(plan, rules) == plan.cost.io_bytes
    return (sum(p.kind == "kernel" for p in plan.partitions), plan.cost.io_bytes), Search(plan.graph, rules).best()


@pytest.mark.slow
def test_kernel_counts_are_optimal_on_the_first_500_graphs_and_io_on_95_percent():
    """Later seeds include graphs that get one kernel too many: see "Where it is not optimal" in the docs."""
    results = {seed: compare(seed) for seed in range(GRAPHS)}
    assert all(best <= ours for ours, best in results.values()), "the search missed a plan"
    several = sum(best[0] >= 2 for _, best in results.values())
    least_io = sum(ours == best for ours, best in results.values())
    print(f"{several} of {GRAPHS} graphs need two or more kernels; {least_io} have the least I/O")
    assert [seed for seed, (ours, best) in results.items() if ours[0] != best[0]] == []
    assert several >= GRAPHS / 2
    assert least_io >= 0.95 * GRAPHS


def test_kernel_counts_are_optimal_on_the_first_50_graphs_and_where_each_row_repeats_a_short_reduction():
    assert [seed for seed in (*range(50), 245) if len({cost[0] for cost in compare(seed)}) > 1] == []


def test_the_search_beats_a_partitioner_that_skips_its_local_moves():
    assert any(best < ours for ours, best in (compare(seed, {"refine_partitions"}) for seed in range(20)))
