"""The benchmarks' results as pictures."""

from benchmarks.model_tables import device_ms, measured
from benchmarks.networks import GROUPS
from benchmarks.tables import LABELS, workloads_and_sweep

COLOURS = {"eager": "#b8b8b8", "inductor": "#e69f00", "fxfuser": "#0072b2"}


def _figure(width, height):
    from matplotlib.figure import Figure  # Only a chart needs it.

    return Figure((width, height), layout="constrained")


def _save(figure, title, path):
    import matplotlib

    figure.suptitle(title, fontsize=10)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False, fontsize=9)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fxfuser"}):
        figure.savefig(path, dpi=110, metadata={"Date": None})


def _bars(axes, values):
    """A group of bars for each name in `values`."""
    labels = [label for label in COLOURS if all(label in group for group in values.values())]
    for k, label in enumerate(labels):
        places = [row + (k - (len(labels) - 1) / 2) * 0.27 for row in range(len(values))]
        axes.barh(places, [group[label] for group in values.values()], 0.27, color=COLOURS[label], label=LABELS[label])
    axes.set_yticks(range(len(values)), values)
    axes.set_ylim(len(values) - 0.5, -0.5)


def _shares(times):
    return {label: 100 * times["floor"] / time for label, time in times.items()}


def draw_kernels(results, path):
    workloads, sweep = workloads_and_sweep(results)
    figure = _figure(10, max(5.4, 0.22 * len(workloads)))
    panels = iter(figure.subfigures(1, 2, width_ratios=(1, 1.1)) if workloads and sweep else [figure])
    if workloads:
        axes = next(panels).subplots()
        _bars(axes, {name: _shares(times) for name, times in workloads.items()})
        axes.axvline(100, color="black", linewidth=0.7, linestyle=":")
    if sweep:
        grid = next(panels).subplots((len(sweep) + 1) // 2, min(len(sweep), 2), sharex=True, sharey=True, squeeze=False)
        for axes, (title, points) in zip(grid.flat, sweep.items(), strict=False):
            shares = [_shares(times) for times in points.values()]
            for label in (label for label in COLOURS if label in shares[0]):
                axes.plot(list(points), [s[label] for s in shares], ".-", color=COLOURS[label], label=LABELS[label])
            axes.axhline(100, color="black", linewidth=0.7, linestyle=":")
            axes.set(xscale="log", ylim=(0, 110))
            axes.set_title(title, fontsize=9)
        for axes in grid[-1]:
            axes.set_xlabel("row width", fontsize=8)
    _save(figure, f"Speed in % of a plain copy's, so higher is better ({results['machine']})", path)


def draw_models(results, path):
    models = {name: model for group in GROUPS for name, model in measured(results, group).items()}
    measures = {
        "device time, ms": {name: device_ms(model) for name, model in models.items()},
        "wall time, ms": {name: model["wall_ms"] for name, model in models.items()},
        "peak memory, GiB": {name: model["peak_gib"] for name, model in models.items() if "peak_gib" in model},
    }
    measures = {title: shown for title, shown in measures.items() if shown}
    figure = _figure(10, 1 + 0.45 * len(models))
    for axes, (title, shown) in zip(figure.subplots(1, len(measures), sharey=True), measures.items(), strict=True):
        # Models differ in size, so each is drawn relative to its longest bar.
        _bars(axes, {name: {k: v / max(values.values()) for k, v in values.items()} for name, values in shown.items()})
        labels = [label for label in COLOURS if all(label in values for values in shown.values())]
        for bars, label in zip(axes.containers, labels, strict=True):
            axes.bar_label(bars, [f"{values[label]:.3g}" for values in shown.values()], padding=2, fontsize=7)
        axes.set(xticks=[], xlim=(0, 1.15))
        axes.set_title(title, fontsize=9)
    _save(figure, f"Whole models; lower is better ({results['machine']})", path)
