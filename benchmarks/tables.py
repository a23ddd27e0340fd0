"""The benchmarks' results as Markdown."""

from collections import defaultdict
from statistics import geometric_mean

LABELS = {"eager": "eager", "inductor": "Inductor", "fxfuser": "fxfuser", "dynamic": "dynamic=True", "floor": "floor"}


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


def _workload_table(workloads):
    labels = [*next(iter(workloads.values()))]
    means = {label: geometric_mean(times[label] for times in workloads.values()) for label in labels}
    ratios = {"speed / Inductor's": ("inductor", "fxfuser"), "dynamic / static speed": ("fxfuser", "dynamic")}
    ratios = {title: pair for title, pair in ratios.items() if set(pair) <= set(labels)}
    rows = [
        [
            name,
            *(f"{times[label]:.1f}" for label in labels),
            *(f"{times[a] / times[b]:.2f}" for a, b in ratios.values()),
        ]
        for name, times in (workloads | {"geometric mean": means}).items()
    ]
    return table(["workload", *map(LABELS.get, labels), *ratios], rows)


def _sweep_table(sweep):
    def cell(times):
        share = f"{times['floor'] / times['fxfuser']:.0%}"
        return f"{share} ({times['inductor'] / times['fxfuser']:.2f})" if "inductor" in times else share

    widths = sorted({width for points in sweep.values() for width in points})
    rows = [[width, *(cell(points[width]) if width in points else "" for points in sweep.values())] for width in widths]
    return table(["width", *sweep], rows)


def _notes(cases):
    kinds = {"inductor_differs": "Inductor differs from eager in", "wrong": "WRONG:"}
    return [
        f"{text} {name}: {'; '.join(c[key])}" for key, text in kinds.items() for name, c in cases.items() if c.get(key)
    ]


def kernel_tables(results):
    workloads, sweep = workloads_and_sweep(results)
    parts = [results["machine"]]
    if workloads:
        parts += ["Device time in µs", _workload_table(workloads)]
    if sweep:
        parts += ["fxfuser's share of copy bandwidth (and its speed / Inductor's)", _sweep_table(sweep)]
    return "\n\n".join([*parts, "\n".join(_notes(results["cases"]))]).strip()


MEASURES = {
    "wall_ms": "wall time, ms",
    "device_ms": "device time, ms",
    "peak_gib": "peak memory, GiB",
    "first_call_s": "first call, s",
    "kernels_compiled": "kernels compiled",
}
_MODEL_COLUMNS = {label: LABELS[label] for label in ("eager", "inductor", "fxfuser", "floor")} | {
    "again": "second process"
}


def _model_row(name, title, values):
    cells = ["" if values.get(label) is None else f"{values[label]:.3g}" for label in _MODEL_COLUMNS]
    return [
        f"{name}: {title}",
        *cells,
        f"{values['fxfuser'] / values['inductor']:.2f}" if values.get("inductor") and values.get("fxfuser") else "",
    ]


def model_tables(results, top=0):
    models = results["models"].items()
    rows = [_model_row(name, title, m[key]) for key, title in MEASURES.items() for name, m in models if key in m]
    parts = [results["machine"], table(["", *_MODEL_COLUMNS.values(), "fxfuser / Inductor"], rows)]
    for name, model in models:
        for compiler, times in model.get("kernel_us", {}).items() if top else ():
            rows = [[kernel[:80], time] for kernel, time in times.items()][:top]
            parts.append(table([f"{name} under {LABELS[compiler]}", "µs"], rows))
        if "left_to_pytorch" in model:
            parts.append(f"{name} leaves to PyTorch: {', '.join(model['left_to_pytorch']['fxfuser'])}")
        for compiler, problems in model.get("problems", {}).items():
            text = "WRONG:" if compiler == "fxfuser" else "Inductor differs from eager in"
            parts += [f"{text} {name}, {len(problems)} tensors: {'; '.join(problems[:3])}"] if problems else []
    return "\n\n".join(parts)
