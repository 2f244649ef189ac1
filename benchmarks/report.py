"""Turns the results into Markdown tables and a plot."""

from benchmarks import step_parts
from benchmarks.contenders import CONTENDERS
from benchmarks.timing import ratio
from benchmarks.workloads import WORKLOADS

STEP_PARTS = {name: part.title for name, part in step_parts.STEP_PARTS.items()}
# For each other part: the headings of its cases, of our time, and of the time that it is held to.
_COMPARISONS = {
    "empty_run": ("Empty `run` and `reduce`", "replicax", "plain JAX"),
    "run_steps": ("100 steps", "`run_steps`", "Python loop"),
    "import": ("Import", "replicax, after jax", "jax"),
    "first_step": ("Time to the first step", "replicax", "hand-written"),
    "short_batch": ("First call of a step", "short batch", "even batch"),
}


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _number(x):
    return f"{x:,.0f}" if x >= 100 else f"{x:#.3g}"


def _spread(seconds, scale=1e3, unit=""):
    median, low, high = (_number(seconds[key] * scale) for key in ("median", "min", "max"))
    return f"{median}{unit} ({low} to {high})"


def _with_unit(seconds):
    median = seconds["median"]
    unit = (1, " s") if median >= 1 else (1e3, " ms") if median >= 1e-3 else (1e6, " µs")
    return _spread(seconds, *unit)


def _ratio(ours, theirs):
    return f"{ratio(ours, theirs):.2f}"


def _step_table(title, results):
    by_workload = {name: results[name] for name in WORKLOADS if name in results}

    def cell(figures, name):
        if name not in figures:
            return ""
        seconds = figures[name]["seconds"]
        ours = next(iter(figures))
        if name == ours:
            return _spread(seconds)
        return f"{_spread(seconds)}, **{_ratio(figures[ours]['seconds'], seconds)}**"

    rows = [
        [contender.label, *(cell(figures, name) for figures in by_workload.values())]
        for name, contender in CONTENDERS.items()
        if any(name in figures for figures in by_workload.values())
    ]
    return _table([f"{title}, ms per step", *by_workload], rows)


def _comparison_table(header, cases):
    rows = [
        [case, _with_unit(ours), _with_unit(theirs), f"**{_ratio(ours, theirs)}**"]
        for case, figures in cases.items()
        for ours, theirs in [(figures["replicax"], figures["baseline"])]
    ]
    return _table([*header, "Ratio"], rows)


def _bandwidth_table(cases):
    def row(size, figures):
        label = f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"
        rates = [_number(size / figures[k]["median"] / 1e9) for k in ("replicax", "baseline")]
        return [label, _with_unit(figures["replicax"]), *rates]

    header = ["All-reduce, per replica", "replicax", "replicax, GB/s", "`lax.psum`, GB/s"]
    return _table(header, [row(int(size), figures) for size, figures in cases.items()])


def _machine(results):
    machine = results["machine"]
    devices = "CPU" if machine["platform"] == "cpu" else machine["kind"]
    return f"{machine['replicas']} replicas on {devices}, {machine['cores']} cores"


def tables(results):
    parts = [
        f"{_machine(results)}. Each time is a median, with its range. In bold: the median over the "
        "rounds of replicax's time over the other's.\n",
        *(_step_table(title, results[p]) for p, title in STEP_PARTS.items() if p in results),
        *(_comparison_table(h, results[p]) for p, h in _COMPARISONS.items() if p in results),
    ]
    if "all_reduce" in results:
        parts.append(_bandwidth_table(results["all_reduce"]))
    return "\n".join(parts)


def plot(results, path):
    """Bars of step times: a row for each process count, and a column for each workload."""
    from matplotlib.figure import Figure

    parts = [part for part in STEP_PARTS if part in results]
    if not parts:
        return
    workloads = [name for name in WORKLOADS if any(name in results[part] for part in parts)]
    names = [[n for n in CONTENDERS if any(n in x for x in results[p].values())] for p in parts]
    heights = list(map(len, names))
    figure = Figure((3 + 2.6 * len(workloads), 1.5 + 0.3 * sum(heights)), layout="constrained")
    grid = figure.subplots(
        len(parts), len(workloads), sharey="row", squeeze=False, height_ratios=heights
    )
    for part, shown, row in zip(parts, names, grid):
        for workload, axes in zip(workloads, row):
            _bars(axes, shown, results[part].get(workload, {}))
            axes.set_title(f"{workload}, {STEP_PARTS[part].lower()}", fontsize=10, loc="left")
        row[0].set_yticks(range(len(shown)), [CONTENDERS[name].label for name in shown])
        row[0].invert_yaxis()
    figure.suptitle(f"Milliseconds per training step, less is better ({_machine(results)})")
    figure.savefig(path, dpi=130)


def _bars(axes, names, figures):
    for place, name in enumerate(names):
        if name not in figures:
            continue
        median, low, high = (figures[name]["seconds"][k] * 1e3 for k in ("median", "min", "max"))
        color = "#0b6bcb" if name == "replicax" else "#9aa5b1"
        style = {"fill": False, "edgecolor": color} if CONTENDERS[name].is_limit else {}
        axes.barh(place, median, 0.7, color=color, **style)
        axes.plot([low, high], [place, place], color="#323f4b", linewidth=1)
        offset = {"xytext": (4, 0), "textcoords": "offset points"}
        axes.annotate(_number(median), (high, place), va="center", fontsize=9, **offset)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.15)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
