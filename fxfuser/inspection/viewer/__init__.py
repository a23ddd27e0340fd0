"""Writes a report as one HTML page that needs no other file."""

import json
import re
from collections.abc import Sequence
from importlib.resources import files

from fxfuser.inspection.description import GraphReport
from fxfuser.inspection.viewer.content import describe_graph
from fxfuser.inspection.viewer.overview import Overview, describe_overview

_LIBRARIES = ("dagre", "d3", "prism")
_SCRIPTS = ("elements", "details", "graph", "costs", "memory", "page")


def render_page(graphs: Sequence[GraphReport], summary: str, overview: Overview) -> str:
    distinct = {graph.compiled: graph for graph in graphs}
    labels = {part: label for k, graph in enumerate(distinct.values()) for part, label in graph.labels(k).items()}
    places = {part: place for place, part in enumerate(labels)}
    described = [{"label": label, **describe_graph(part, places)} for part, label in labels.items()]
    data = json.dumps({"summary": summary, "graphs": described, **describe_overview(overview, places)})

    def asset(name: str) -> str:
        return files(__package__).joinpath(name).read_text(encoding="utf-8")

    parts = {
        # With no "<" the data cannot end its script element. The page shows it only as text nodes.
        "data": data.replace("<", "\\u003c"),
        "libraries": "\n;".join(
            f"/*\n{asset(f'vendor/{name}.LICENSE')}*/\n{asset(f'vendor/{name}.min.js')}" for name in _LIBRARIES
        ),
        "script": "\n".join(asset(f"{name}.js") for name in _SCRIPTS),
        "style": asset("page.css"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda place: parts[place[1]], asset("page.html"))
