"""Turns the results into Markdown tables."""

import re

from benchmarks.comparisons import COMPARISONS
from benchmarks.contenders import CONTENDERS
from benchmarks.step_parts import LIMITS, STEP_PARTS, STEP_TARGETS
from benchmarks.timing import ratio
from benchmarks.workloads import WORKLOADS


def number(x):
    return f"{x:,.0f}" if x >= 99.95 else f"{x:#.3g}"


def machine(results):
    found = results["machine"]
    devices = "CPU" if found["platform"] == "cpu" else found["kind"]
    return f"{found['replicas']} replicas on {devices}, {found['cores']} cores"


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _time(seconds):
    median = seconds["median"]
    scale, unit = (1, "s") if median >= 1 else (1e3, "ms") if median >= 1e-3 else (1e6, "µs")
    return f"{number(median * scale)} {unit}"


def _ratio(ours, theirs):
    found = ratio(ours, theirs)
    digits = 2 if found["median"] >= 0.01 else 5
    return "**{:.{n}f}** ({:.{n}f} to {:.{n}f})".format(
        found["median"], found["low"], found["high"], n=digits
    )


def _verdict(ours, theirs, bound):
    """Judges the ratio before it is rounded, and shows a miss that rounding would hide."""
    if bound is None:
        return ""
    found = ratio(ours, theirs)["median"]
    if found <= bound:
        return f"{bound:.2f}, met"
    return f"{bound:.2f}, **missed**" + (f" at {found:.3f}" if round(found, 2) <= bound else "")


def _median(seconds):
    return seconds["median"]


def _step_table(title, results):
    by_workload = {name: results[name] for name in WORKLOADS if name in results}

    def cell(figures, name):
        if name not in figures:
            return ""
        first, seconds = next(iter(figures)), figures[name]["seconds"]
        time = number(seconds["median"] * 1e3)
        return time if name == first else f"{time}, {_ratio(figures[first]['seconds'], seconds)}"

    def over_limit(figures):
        if not set(LIMITS) < set(figures):
            return ""
        longer = max((figures[name]["seconds"] for name in LIMITS), key=_median)
        return _ratio(next(iter(figures.values()))["seconds"], longer)

    rows = [
        [contender.label, *(cell(figures, name) for figures in by_workload.values())]
        for name, contender in CONTENDERS.items()
        if any(name in figures for figures in by_workload.values())
    ]
    if any(limits := list(map(over_limit, by_workload.values()))):
        rows.append(["the link's limit: the longer of those two", *limits])
    sized = [next(iter(figures.values()))["workload"] for figures in by_workload.values()]
    headings = [re.sub(r":(\d+)", r", \1 rows", name) for name in sized]
    return _table([f"{title}, ms per step", *headings], rows)


def _target_rows(results):
    for target in STEP_TARGETS:
        for workload, bound in zip(STEP_PARTS[target.part].workloads, target.bounds, strict=True):
            figures = results.get(target.part, {}).get(workload, {})
            if {target.ours, *target.peers} <= set(figures):
                peer = min((figures[name]["seconds"] for name in target.peers), key=_median)
                times = figures[target.ours]["seconds"], peer
                yield [target.label, workload, _ratio(*times), _verdict(*times, bound)]


def _comparison_table(part, cases):
    rows = [
        [case, _time(ours), _time(theirs), _ratio(ours, theirs), _verdict(ours, theirs, x["bound"])]
        for case, x in cases.items()
        for ours, theirs in [(x["ours"], x["theirs"])]
    ]
    header = [part.title, part.ours, part.theirs, "Ratio", "Target"]
    width = 5 if any(row[-1] for row in rows) else 4
    return _table(header[:width], [row[:width] for row in rows])


def tables(results):
    """Each part's table by its name, after that of the targets for training steps."""
    found = {}
    if rows := list(_target_rows(results)):
        found["targets"] = _table(["replicax's time over", "Workload", "Ratio", "Target"], rows)
    found |= {n: _step_table(p.title, results[n]) for n, p in STEP_PARTS.items() if n in results}
    found |= {n: _comparison_table(p, results[n]) for n, p in COMPARISONS.items() if n in results}
    return found


def text(results):
    legend = (
        f"{machine(results)}. Each time is a median. In bold: the median over the rounds of the "
        "first contender's time over the other's, with its quartiles.\n"
    )
    return "\n".join([legend, *tables(results).values()])


def with_tables(page, results):
    """The page, with a new table under each line `<!-- table: NAME -->` that was measured."""
    new = tables(results)

    def replaced(old):
        return f"<!-- table: {old[1]} -->\n\n{new[old[1]]}\n" if old[1] in new else old[0]

    return re.sub(r"<!-- table: (\w+) -->\n\n(?:(?:\|.*\n)+\n)?", replaced, page)
