"""The matmul benchmark's results as Markdown."""

from collections import defaultdict
from statistics import geometric_mean

from benchmarks.tables import table

FEW_ROWS = 16
LABELS = {
    "fxfuser": "fxfuser",
    "dynamic": "fxfuser, dynamic",
    "eager": "eager",
    "cublas": "cuBLAS bf16",
    "inductor": "Inductor max-autotune",
    "cusparselt": "cuSPARSELt",
}


def _mean(cases, label):
    """None unless every case has that time, since a mean over fewer shapes could not be compared."""
    times = [case.get("microseconds", {}).get(label) for case in cases]
    return geometric_mean(times) if all(times) else None


def _cell(cases, label):
    mean, ours = _mean(cases, label), _mean(cases, "fxfuser")
    if mean is None:
        return ""
    if label not in cases[0]["routes"]:
        return f"{mean:.1f} ({mean / ours:.2f})"
    routes = [case["routes"][label] for case in cases]
    return f"{mean:.1f} {routes[0] if len(set(routes)) == 1 else '/'.join(routes)}"


def _table(title, cases):
    by_rows = defaultdict(list)
    for case in cases:
        by_rows[case["rows"]].append(case)
    if len(by_rows) > 1 and max(by_rows) <= FEW_ROWS:
        by_rows["all"] = cases
    labels = [label for label in LABELS if any(label in case.get("microseconds", ()) for case in cases)]
    rows = [[count, *(_cell(group, label) for label in labels)] for count, group in by_rows.items()]
    return table([f"{title}: rows", *map(LABELS.get, labels)], rows)


def matmul_tables(results):
    cases, groups = results["cases"], defaultdict(list)
    for case in sorted(cases, key=lambda case: case["rows"]):
        groups[case["rows"] > FEW_ROWS, case["kind"]].append(case)
    shapes = ", ".join(dict.fromkeys(f"{case['n']}x{case['k']}" for case in cases))
    heading = (
        f"{results['machine']}, fxfuser in mode {results['mode']}. Device time in µs, in geometric mean over {shapes}. "
        "After fxfuser's is its route, and in brackets is how many times as fast fxfuser is."
    )
    notes = [
        f"{prefix}{case['kind']} {case['n']}x{case['k']}, {case['rows']} rows: {text}"
        for key, prefix in (("notes", ""), ("wrong", "WRONG: "))
        for case in cases
        for text in case.get(key, ())
    ]
    return "\n\n".join([heading, *(_table(kind, group) for (_, kind), group in groups.items()), *notes])
