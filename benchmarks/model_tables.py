"""The results of the benchmark of whole models, as Markdown."""

import re
from statistics import geometric_mean

from benchmarks.networks import GROUPS
from benchmarks.tables import LABELS, table

# A library's kernel is of the first kind that its name matches.
_LIBRARY_KINDS = {
    "attention": "flash|fmha|sdpa|attention|cudnn::fusion",
    "convolution": "cudnn|fprop|dgrad|wgrad|conv(?!ert)|implicit_gemm|nchwToNhwc|nhwcToNchw|nhwcAddPadding",
    "matmul": "gemm|gemv|nvjet|cublas|cutlass",
    "ATen": "",
}
KINDS = ("matmul", "attention", "convolution", "ATen", "generated")


def kind_of(kernel, our_kernels):
    """A generated matmul or attention counts with the libraries', its epilogue included."""
    if kernel in our_kernels and kernel.startswith(("wgmma_", "matmul_", "attention_")):
        return "attention" if kernel.startswith("attention_") else "matmul"
    if kernel in our_kernels or kernel.startswith(("triton_poi", "triton_red", "triton_per", "triton_spl")):
        return "generated"
    return next(kind for kind, pattern in _LIBRARY_KINDS.items() if re.search(pattern, kernel))


def milliseconds_by_kind(model, label):
    times = dict.fromkeys(KINDS, 0.0)
    for kernel, microseconds in model["kernel_us"][label].items():
        times[kind_of(kernel, model["our_kernels"])] += microseconds / 1e3
    return times


def device_ms(model):
    return {label: sum(times.values()) / 1e3 for label, times in model["kernel_us"].items()}


def _figures(values):
    return " / ".join(f"{values[label]:.3g}" for label in LABELS if label in values)


def _speed_table(models):
    columns = " / ".join(LABELS[label] for label in LABELS if label in next(iter(models.values()))["wall_ms"])
    times = {name: device_ms(model) for name, model in models.items()}
    speeds = {name: ms["inductor"] / ms["fxfuser"] for name, ms in times.items() if "inductor" in ms}
    rows = [
        [
            name,
            f"{speeds[name]:.2f}" if speeds else "",
            _figures(times[name]),
            _figures(model["wall_ms"]),
            _figures(model.get("peak_gib", {})),
            f"{model['floor_ms'] / times[name]['fxfuser']:.0%}" if model.get("floor_ms") else "",
        ]
        for name, model in models.items()
    ]
    if len(speeds) > 1:
        rows.append(["geometric mean", f"{geometric_mean(speeds.values()):.2f}", "", "", "", ""])
    return table(["model", "speed / Inductor's", f"device ms: {columns}", "wall ms", "peak GiB", "floor / ours"], rows)


def _kind_table(models):
    compilers = [label for label in ("inductor", "fxfuser") if label in next(iter(models.values()))["wall_ms"]]
    rows = []
    for name, model in models.items():
        columns = [milliseconds_by_kind(model, compiler) for compiler in compilers]
        cells = ([times[kind] for times in columns] for kind in KINDS)
        rows.append([name, *(" / ".join(f"{ms:.2f}" for ms in cell) if any(cell) else "" for cell in cells)])
    return table([f"device ms: {' / '.join(map(LABELS.get, compilers))}", *KINDS], rows)


def _notes(name, model, top):
    for label, times in model.get("kernel_us", {}).items() if top else ():
        rows = [[kernel[:80], time] for kernel, time in times.items()][:top]
        if label != "eager":
            yield table([f"{name} under {LABELS[label]}", "µs"], rows)
    if model.get("left_to_pytorch"):
        yield f"{name} leaves to PyTorch: {', '.join(model['left_to_pytorch'])}"
    for compiler, problems in model["problems"].items():
        text = "WRONG:" if compiler == "fxfuser" else "Inductor differs from eager in"
        if problems:
            yield f"{text} {name}, {len(problems)} tensors: {'; '.join(problems[:3])}"


def measured(results, group):
    """The models of `group` that have times."""
    models = results["models"]
    return {name: models[name] for name in GROUPS[group] if "wall_ms" in models.get(name, {})}


def model_tables(results, top=0):
    parts = [results["machine"]]
    for group in GROUPS:
        if models := measured(results, group):
            parts += [f"Group: {group}", _speed_table(models), _kind_table(models)]
    parts += [note for name, model in results["models"].items() for note in _notes(name, model, top)]
    return "\n\n".join(parts)
