"""Writes each compiled graph to a folder, for the `dump` option."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fxfuser.compiler import CompiledGraph
from fxfuser.report import Report


def dump(graph: CompiledGraph, folder: str) -> None:
    """Writes a graph's table, sources and page, under a number that no earlier file in `folder` has."""
    report = Report([graph])
    sources = dict.fromkeys(kernel.source for kernel in report.kernels)
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            path = Path(folder) / f"graph_{number}.txt"
            try:
                # Creating the file claims its number, even against other processes.
                with path.open("x", encoding="utf-8") as file:
                    file.write("\n\n".join([str(report), *sources, graph.executable.source]))
                break
            except FileExistsError:
                continue
        report.save(path.with_suffix(".html"))
    except OSError as error:
        raise OSError(f"fxfuser cannot write to its dump folder {folder!r}: {error}") from error


def dumping_after_first_call(
    run: Callable[[list[Any]], Any], graph: CompiledGraph, folder: str
) -> Callable[[list[Any]], Any]:
    """For a graph whose first call picks its kernels."""
    calls = itertools.count()

    def run_and_dump(arguments: list[Any]) -> Any:
        results = run(arguments)
        if next(calls) == 0:
            dump(graph, folder)
        return results

    return run_and_dump
