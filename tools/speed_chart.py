"""Draws docs/speed.svg from the tables in docs/performance/. A test checks that it is current."""

import hashlib
import sys
from collections import defaultdict
from pathlib import Path

PAGES = Path(__file__).parents[1] / "docs" / "performance"
CHART = PAGES.with_name("speed.svg")

Ratios = dict[str, list[float]]  # the best peer's time over ours, for each row of a section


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


def fingerprint(ratios: Ratios) -> str:
    return hashlib.sha256(repr(ratios).encode()).hexdigest()[:16]


def draw(ratios: Ratios, path: Path) -> None:
    import matplotlib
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
    with matplotlib.rc_context({"svg.hashsalt": "ortops", "svg.fonttype": "none"}):  # a small, stable file
        figure.savefig(path, metadata={"Date": None, "Description": fingerprint(ratios)})


if __name__ == "__main__":
    draw(current_ratios(), CHART)
    print(f"wrote {CHART}", file=sys.stderr)
