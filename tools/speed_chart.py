"""Draws the docs' charts from the tables in docs/performance/. A test checks that they are current."""

import hashlib
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

PAGES = Path(__file__).parents[1] / "docs" / "performance"
CHART, LATENCY_CHART = PAGES.with_name("speed.svg"), PAGES.with_name("latency.svg")

Ratios = dict[str, list[float]]  # the best peer's time over ours, for each row of a section
Latencies = dict[str, list[list[float]]]  # for each model: the rate, the requests, and the four times


def ratios_in(page: str) -> Ratios:
    """Of the tables with a column "... / ortops". Their peers stand between ours and the first ratio."""
    found: Ratios = defaultdict(list)
    section = ""
    for block in page.split("\n\n"):
        if block.startswith("#"):
            section = block.strip("# \n")
        elif block.startswith("|") and "/ ortops |" in block:
            header, _, *rows = ([x.strip() for x in line.split("|")[2:-1]] for line in block.splitlines())
            end = next(place for place, name in enumerate(header) if " / " in name)
            peers = [place for place in range(end) if not header[place].startswith("ortops")]
            for row in rows:
                if times := [float(row[place]) for place in peers if row[place]]:
                    found[section].append(min(times) / float(row[0]))
    return dict(found)


def current_ratios() -> Ratios:
    return ratios_in("\n".join(page.read_text() for page in sorted(PAGES.glob("*.md"))))


def fingerprint(data: object) -> str:
    return hashlib.sha256(repr(data).encode()).hexdigest()[:16]


def save(figure: Any, path: Path, data: object) -> None:
    import matplotlib

    with matplotlib.rc_context({"svg.hashsalt": "ortops", "svg.fonttype": "none"}):  # a small, stable file
        figure.savefig(path, metadata={"Date": None, "Description": fingerprint(data)})


def draw(ratios: Ratios, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 1 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for line, values in enumerate(ratios.values()):
        colours = ["#0072b2" if value >= 1 else "#d55e00" for value in values]
        axes.scatter(values, [line] * len(values), c=colours, alpha=0.6, linewidths=0, zorder=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Best peer's time / ortops' time. Right of the line, ortops is faster.")
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    save(figure, path, ratios)


def current_latencies() -> Latencies:
    (table,) = (x for x in (PAGES / "serving.md").read_text().split("\n\n") if "| Requests/s |" in x)
    rows: Latencies = defaultdict(list)
    for line in table.splitlines()[2:]:
        model, *cells = (cell.strip() for cell in line.split("|")[1:-1])
        rows[model].append(list(map(float, cells)))
    return dict(rows)


def draw_latencies(rows: Latencies, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 2.6 * len(rows)), layout="constrained")
    for pair, (model, values) in zip(figure.subplots(len(rows), 2, squeeze=False), rows.items(), strict=True):
        rates, _, *times = zip(*values, strict=True)
        for axes, title, (median, tail) in zip(
            pair, ("first token", "between tokens"), (times[:2], times[2:]), strict=True
        ):
            axes.plot(rates, tail, "s--", color="#d55e00", label="99th percentile")
            axes.plot(rates, median, "o-", color="#0072b2", label="median")
            axes.set(
                title=f"{model}: {title}",
                xlabel="Requests/s",
                ylabel="ms",
                xticks=rates,
                ylim=(0, 1.1 * max(tail)),
            )
            axes.grid(color="0.9")
            axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    save(figure, path, rows)


if __name__ == "__main__":
    draw(current_ratios(), CHART)
    draw_latencies(current_latencies(), LATENCY_CHART)
    print(f"wrote {CHART} and {LATENCY_CHART}", file=sys.stderr)
