"""Picks the memory orders under which a graph transposes the fewest elements.

Each move spreads one order from some producers to all that they connect with. A minimum cut then says which of those
take it, and which keep the order that they have.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import networkx as nx
from torch import fx

from fxfuser.rewrites.convolutions import is_convolution, is_faster_channels_last, operands_of
from fxfuser.rewrites.layouts.reads import Order, Read, Reads, among, channels_last

log = logging.getLogger(__name__)

Orders = Mapping[fx.Node, Order]

# The cost of transposing an element: in a kernel that runs anyway, and in a copy of its own, be it ours or cuDNN's.
_FUSED, _COPIED = 2, 4
# A convolution that gains nothing stays as it is.
_CHANGE = 1


def best_orders(reads: Reads) -> Orders:
    """An order for each producer."""
    search = _Search(reads)
    convolutions = [node for node in reads.traced if is_convolution(node)]
    orders = {node: channels_last(operands_of(node)[0].meta["val"].dim()) for node in convolutions}
    search.move({n: order for n, order in orders.items() if order != reads.traced[n] and is_faster_channels_last(n)})
    for read in reads.all:
        if search.cost(read, {}):
            for node, order in list(search.remedies(read, {})):
                if (node, order) not in search.tried:
                    search.move({node: order})
    return search.orders


class _Search:
    """Improves `orders` move by move. In each method, `changes` take the place of some of them."""

    def __init__(self, reads: Reads) -> None:
        self.reads, self.orders = reads, dict(reads.traced)
        self.tried: set[tuple[fx.Node, Order]] = set()
        self.touching: dict[fx.Node | None, list[Read]] = defaultdict(list)
        for read in reads.all:
            self.touching[read.tensor.producer].append(read)
            self.touching[read.reader].append(read)

    def _order(self, node: fx.Node, changes: Orders) -> Order:
        return changes.get(node, self.orders[node])

    def _seen(self, read: Read, changes: Orders) -> Order | None:
        """The order of the tensor that is read. None if that is no view of its base any more."""
        producer = read.tensor.producer
        if producer is None or self._order(producer, changes) == self.reads.traced[producer]:
            return read.tensor.traced
        return read.tensor.order_under(self._order(producer, changes))

    def cost(self, read: Read, changes: Orders) -> int:
        """What it costs that the two sides of `read` disagree."""
        tensor = read.tensor
        if read.reader is None:
            base = tuple(tensor.base.memory_order)
            is_traced = tensor.producer is None or among(self._order(tensor.producer, changes), base) == base
            return 0 if is_traced else _COPIED * read.elements
        seen, cost = self._seen(read, changes), 0
        if seen is None:
            seen, cost = tensor.traced, _COPIED * tensor.elements
        given = tuple(read.dims[dim] for dim in seen if dim in read.dims)
        wanted = among(self._order(read.reader, changes), given)
        if is_convolution(read.reader):
            return cost + (_COPIED * read.elements if given != wanted else 0)
        # A kernel minds only which dimension is innermost.
        return cost + (_FUSED * read.elements if given[-1:] != wanted[-1:] else 0)

    def remedies(self, read: Read, changes: Orders) -> Iterator[tuple[fx.Node, Order]]:
        """For each op on a side of `read`, the order with which it would agree with the other side."""
        tensor, reader = read.tensor, read.reader
        if reader and not is_convolution(reader) and (seen := self._seen(read, changes)):
            order = tuple(read.dims[dim] for dim in seen if dim in read.dims)
            if len(order) == len(self.orders[reader]) and order != self.orders[reader]:
                yield reader, order
        if tensor.producer and not is_convolution(tensor.producer):
            own = {theirs: dim for dim, theirs in read.dims.items()}
            wanted = tuple(own[dim] for dim in self._order(reader, changes) if dim in own) if reader else ()
            if (found := tensor.order_of_base(wanted)) and found != self.orders[tensor.producer]:
                yield tensor.producer, found

    def move(self, seeds: Orders) -> None:
        """Spreads the orders of `seeds`, and keeps those that lower the cost."""
        offered = self._spread(seeds)
        self.tried.update(offered.items())
        reads = list({id(read): read for node in offered for read in self.touching[node]}.values())
        changes = self._cheapest(offered, reads) if offered else {}
        gain = sum(self.cost(read, {}) - self.cost(read, changes) for read in reads) + sum(map(self._gain, changes))
        if gain > 0:
            log.info("these get another layout: %s", sorted(changes))
            self.orders.update(changes)

    def _gain(self, node: fx.Node) -> int:
        """What `node` itself gains from a new order: for a convolution, the library's copies of all its tensors."""
        if not is_convolution(node):
            return 0
        tensors = (self.reads.tensors[each] for each in (*operands_of(node), *self.reads.results[node]))
        return _COPIED * sum(tensor.elements for tensor in tensors if len(tensor.traced) > 1) - _CHANGE

    def _spread(self, seeds: Orders) -> Orders:
        offered, pending = dict(seeds), list(seeds)
        for node in pending:
            for read in self.touching[node]:
                other = read.tensor.producer if read.reader is node else read.reader
                if other and other not in offered and (order := dict(self.remedies(read, offered)).get(other)):
                    offered[other] = order
                    pending.append(other)
        return offered

    def _cheapest(self, offered: Orders, reads: Iterable[Read]) -> Orders:
        """The part of `offered` that costs least. Of equal parts it is the largest, so an order lasts while it can."""
        dearer = {node: -self._gain(node) for node in offered}  # By how much it is dearer to change than to keep.
        capacities: dict[tuple[object, object], int] = defaultdict(int)
        for read in reads:
            sides = [node for node in (read.tensor.producer, read.reader) if node and node in offered]
            neither, *alone = (self.cost(read, {n: offered[n] for n in part}) for part in [[], *([n] for n in sides)])
            dearer[sides[0]] += alone[0] - neither
            if len(sides) == 2:
                both = self.cost(read, offered)
                dearer[sides[1]] += both - alone[0]
                capacities[sides[1], sides[0]] += max(0, sum(alone) - neither - both)
        network = nx.DiGraph()
        network.add_nodes_from(["change", "keep"])
        capacities.update({(n, "keep") if cost > 0 else ("change", n): abs(cost) for n, cost in dearer.items()})
        network.add_weighted_edges_from(((*ends, size) for ends, size in capacities.items()), "capacity")
        _, (changed, _) = nx.minimum_cut(network, "change", "keep", flow_func=nx.flow.boykov_kolmogorov)
        return {node: order for node, order in offered.items() if node in changed}
