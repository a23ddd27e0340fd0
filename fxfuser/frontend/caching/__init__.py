"""Keeps compiled graphs for other processes: in torch's cache on disk, and in the files of `aot_compile`."""
