"""The benchmarks' results as pictures."""

from benchmarks.tables import LABELS, MEASURES, workloads_and_sweep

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
    figure = _figure(10, 5.4)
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
    figure = _figure(10, 2.8)
    for axes, key in zip(figure.subplots(1, 3), ("wall_ms", "peak_gib", "first_call_s"), strict=True):
        measured = {name: model[key] for name, model in results["models"].items() if model.get(key, {}).get("fxfuser")}
        # Models differ in size, so each is drawn relative to its longest bar.
        shown = {name: {k: v for k, v in values.items() if k in COLOURS} for name, values in measured.items()}
        if shown:
            _bars(
                axes, {name: {k: v / max(values.values()) for k, v in values.items()} for name, values in shown.items()}
            )
        for bars, label in zip(
            axes.containers, (k for k in COLOURS if all(k in v for v in shown.values())), strict=False
        ):
            axes.bar_label(bars, [f"{values[label]:.3g}" for values in shown.values()], padding=2, fontsize=8)
        axes.set(xticks=[], xlim=(0, 1.15))
        axes.set_title(MEASURES[key], fontsize=9)
    _save(figure, f"Whole models; lower is better ({results['machine']})", path)
