"""Draws the step times as bars: a row for each place, and a column for each workload."""

from benchmarks.contenders import CONTENDERS
from benchmarks.report import machine, number
from benchmarks.step_parts import STEP_PARTS
from benchmarks.workloads import WORKLOADS

PLOTTED = ("one_process", "two_processes", "link_1")


def plot(results, path):
    """Returns whether there was anything to draw."""
    from matplotlib.figure import Figure

    parts = [part for part in PLOTTED if part in results]
    if not parts:
        return False
    workloads = [name for name in WORKLOADS if any(name in results[part] for part in parts)]
    names = [[n for n in CONTENDERS if any(n in x for x in results[p].values())] for p in parts]
    heights = list(map(len, names))
    figure = Figure((3 + 2.6 * len(workloads), 1.5 + 0.24 * sum(heights)), layout="constrained")
    grid = figure.subplots(
        len(parts), len(workloads), sharey="row", squeeze=False, height_ratios=heights
    )
    for part, shown, row in zip(parts, names, grid):
        for workload, axes in zip(workloads, row):
            _bars(axes, shown, results[part].get(workload, {}))
            axes.set_title(f"{STEP_PARTS[part].title}: {workload}", fontsize=10, loc="left")
        row[0].set_yticks(range(len(shown)), [CONTENDERS[n].label.replace("`", "") for n in shown])
        row[0].invert_yaxis()
    figure.suptitle(f"Milliseconds per training step, less is better ({machine(results)})")
    figure.savefig(path, dpi=130)
    return True


def _bars(axes, names, figures):
    for place, name in enumerate(names):
        if name not in figures:
            continue
        median, low, high = (figures[name]["seconds"][k] * 1e3 for k in ("median", "low", "high"))
        color = "#0b6bcb" if name.startswith("replicax") else "#9aa5b1"
        style = {"fill": False, "edgecolor": color} if CONTENDERS[name].is_limit else {}
        axes.barh(place, median, 0.7, color=color, **style)
        axes.plot([low, high], [place, place], color="#323f4b", linewidth=1)
        offset = {"xytext": (4, 0), "textcoords": "offset points"}
        axes.annotate(number(median), (high, place), va="center", fontsize=9, **offset)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.15)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
