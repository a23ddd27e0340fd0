"""Writes each compiled graph to a folder, for the `dump` option."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fxfuser.compiler import CompiledGraph, LoweredGraph
from fxfuser.core.options import Options
from fxfuser.core.passes import Snapshot
from fxfuser.inspection.report import Report
from fxfuser.runtime.cudagraphs.replay import Runner

log = logging.getLogger(__name__)


class UnwritableFolder(OSError):
    """A folder for dumps or profiles cannot be written. That is the user's error, and never a fallback."""


def dump(graph: CompiledGraph, folder: str, earlier: Sequence[Snapshot] = ()) -> None:
    """Writes a graph's table, sources, page and snapshots, under a number that no earlier graph in `folder` has.

    `earlier` has the snapshots of the frontend's passes, which a forward graph and its backward share.
    """
    graph.executable.finish_building()
    report = Report([graph])
    sources = dict.fromkeys(kernel.source for kernel in report.kernels)
    _, *subgraphs = _with_subgraphs(graph)
    called = (graph.executable.called[id(subgraph.lowered.program)] for subgraph in subgraphs)
    functions = [graph.executable.source, *(f"# graph 0.{k}\n{each.source}" for k, each in enumerate(called, 1))]
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths = (Path(folder) / f"graph_{number}.txt" for number in itertools.count())
        # A number is also taken if only its passes are left.
        free = (path for path in paths if not (Path(folder) / "passes" / path.stem).exists())
        path = claimed_file(free, "\n\n".join([str(report), *sources, *functions]))
        passes = Path(folder) / "passes" / path.stem
        report.save(path.with_suffix(".html"))
        _write_snapshots([*earlier, *graph.snapshots], passes)
        for k, subgraph in enumerate(subgraphs, 1):
            _write_snapshots(subgraph.snapshots, passes / f"subgraph_{k}")
    except OSError as error:
        raise UnwritableFolder(f"fxfuser cannot write to its dump folder {folder!r}: {error}") from error
    log.info("the %s graph is dumped to %s", graph.role, path)


def claimed_file(paths: Iterator[Path], text: str) -> Path:
    """Writes the first of `paths` that does not exist. Creating it claims its name, even against other processes."""
    while True:
        with contextlib.suppress(FileExistsError), (path := next(paths)).open("x", encoding="utf-8") as file:
            file.write(text)
            return path


def _with_subgraphs(graph: LoweredGraph) -> list[LoweredGraph]:
    """`graph` and its distinct subgraphs at any depth, in the order of a report."""
    called = (inner for part in graph.plan.partitions for inner in graph.subgraphs.get(part.nodes[0], ()))
    return list(dict.fromkeys([graph, *(each for inner in called for each in _with_subgraphs(inner))]))


def _write_snapshots(snapshots: Sequence[Snapshot], folder: Path) -> None:
    """Writes a file for each snapshot, named so that they sort in the order of the passes."""
    folder.mkdir(parents=True)
    for number, (stage, name, text) in enumerate(snapshots):
        (folder / f"{number:02}_{stage}_{name}.txt").write_text(text + "\n", encoding="utf-8")


def dumped(run: Runner, graph: CompiledGraph, options: Options, earlier: Sequence[Snapshot] = ()) -> Runner:
    """Dumps `graph` if the options ask for it: now, or after the first call if that picks its kernels."""
    folder, calls = options.dump, itertools.count()
    if not folder:
        return run
    if not options.tunes:
        dump(graph, folder, earlier)
        return run

    def run_and_dump(arguments: list[Any]) -> Any:
        results = run(arguments)
        if next(calls) == 0:
            dump(graph, folder, earlier)
        return results

    return run_and_dump
