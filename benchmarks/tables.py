"""The benchmarks' results as Markdown."""

from collections import defaultdict
from statistics import geometric_mean, median_high

from benchmarks.hard_workloads import HARD_WORKLOADS
from benchmarks.workloads import WORKLOADS

LABELS = {"eager": "eager", "inductor": "Inductor", "fxfuser": "fxfuser", "dynamic": "dynamic=True", "floor": "floor"}
# A shorter kernel is mostly its launch, and may find its tensors in the L2 cache.
_SHORTEST_ESTIMATED = 10


def table(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def workloads_and_sweep(results):
    """The times of each workload; and for each op and dtype of the sweep, those of each width."""
    workloads, sweep = {}, defaultdict(dict)
    for name, case in results["cases"].items():
        if "microseconds" in case and name.startswith("sweep/"):
            _, op, dtype, width = name.split("/")
            sweep[f"{op} {dtype}"][int(width)] = case["microseconds"]
        elif "microseconds" in case:
            workloads[name] = case["microseconds"]
    return workloads, sweep


def _workload_table(workloads, rival):
    """`rival` names the columns whose least time ours is compared with."""
    labels = [*next(iter(workloads.values()))]
    title = "speed / Inductor's" if rival == ["inductor"] else "speed / the faster's"
    ratios = {title: (rival, "fxfuser"), "dynamic / static speed": (["fxfuser"], "dynamic")}
    speeds = {
        title: [min(times[label] for label in others) / times[ours] for times in workloads.values()]
        for title, (others, ours) in ratios.items()
        if {*others, ours} <= set(labels)
    }
    columns = [([times[label] for times in workloads.values()], ".1f") for label in labels]
    columns += [(values, ".2f") for values in speeds.values()]
    cells = [[format(value, digits) for value in (*values, geometric_mean(values))] for values, digits in columns]
    rows = zip([*workloads, "geometric mean"], *cells, strict=True)
    return table(["workload", *map(LABELS.get, labels), *speeds], rows)


def _sweep_table(sweep):
    def cell(times):
        share = f"{times['floor'] / times['fxfuser']:.0%}"
        return f"{share} ({times['inductor'] / times['fxfuser']:.2f})" if "inductor" in times else share

    widths = sorted({width for points in sweep.values() for width in points})
    rows = [[width, *(cell(points[width]) if width in points else "" for points in sweep.values())] for width in widths]
    return table(["width", *sweep], rows)


def _estimate_table(cases):
    """The kernels whose estimates are furthest off, and a summary of all."""
    pairs = [
        (f"{name}: {kernel}", estimated, case["kernels"]["fxfuser"].get(kernel, 0))
        for name, case in cases.items()
        for kernel, estimated in case.get("estimates", {}).items()
    ]
    pairs = [pair for pair in pairs if pair[2] >= _SHORTEST_ESTIMATED]
    if not pairs:
        return ""
    pairs.sort(key=lambda pair: _factor(*pair[1:]), reverse=True)
    factors = [_factor(*pair[1:]) for pair in pairs]
    summary = (
        f"Of {len(pairs)} kernels of {_SHORTEST_ESTIMATED} µs or more, half are estimated within a factor of "
        f"{median_high(factors):.2f}, and nine in ten within {factors[len(pairs) // 10]:.2f}. The furthest off:"
    )
    rows = [[name, f"{estimated:.0f}", f"{measured:.0f}"] for name, estimated, measured in pairs[:5]]
    return f"{summary}\n\n{table(['kernel', 'estimated µs', 'measured µs'], rows)}"


def _factor(estimated, measured):
    return max(estimated / measured, measured / estimated)


def _notes(cases):
    kinds = {"inductor_differs": "Inductor differs from eager in", "wrong": "WRONG:"}
    return [
        f"{text} {name}: {'; '.join(c[key])}" for key, text in kinds.items() for name, c in cases.items() if c.get(key)
    ]


def kernel_tables(results):
    workloads, sweep = workloads_and_sweep(results)
    parts = [results["machine"]]
    for names, rival in ((WORKLOADS, ["inductor"]), (HARD_WORKLOADS, ["eager", "inductor"])):
        if chosen := {name: times for name, times in workloads.items() if name in names}:
            parts += ["Device time in µs", _workload_table(chosen, rival)]
    if sweep:
        parts += ["fxfuser's share of copy bandwidth (and its speed / Inductor's)", _sweep_table(sweep)]
    parts += [_estimate_table(results["cases"]), "\n".join(_notes(results["cases"]))]
    return "\n\n".join(filter(None, parts))
