"""Whole programs, written and called as users do, in groups that are each measured as one table."""

from benchmarks.networks import convolutional, decoders, drop_in, losses, standard
from benchmarks.networks.network import GROUPS, NETWORKS, Network, build

__all__ = ["GROUPS", "NETWORKS", "Network", "build", "convolutional", "decoders", "drop_in", "losses", "standard"]
