"""The docs agree with the library, with the repository, and with each other."""

import fnmatch
import re
from pathlib import Path

import pytest

from ortops.export import functional
from tools import op_reference, speed_chart

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
MANUAL = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
FOLDERS = [".ci", "benchmarks", "docs", "examples", "export", "ortops", "ortops_src", "tests", "tools"]
FILES = [f"/{path.relative_to(ROOT)}" for folder in FOLDERS for path in (ROOT / folder).rglob("*")]


def name_of(page):
    return str(page.relative_to(DOCS if page.is_relative_to(DOCS) else ROOT))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def test_the_node_reference_is_current():
    assert op_reference.PAGE.read_text() == op_reference.page(), "run `make docs`"


def test_the_chart_is_current():
    ratios = speed_chart.current_ratios()
    assert ratios and speed_chart.fingerprint(ratios) in speed_chart.CHART.read_text(), "run `make docs`"


def test_the_latency_chart_is_current():
    fingerprint = speed_chart.fingerprint(speed_chart.current_latencies())
    assert fingerprint in speed_chart.LATENCY_CHART.read_text(), "run `make docs`"


def test_the_chart_takes_the_fastest_peer_and_keeps_losses():
    page = """## GEMMs

| Work | ortops | torch | fast torch | ortops fp16 | torch / ortops | Share of a copy |
| --- | ---: | ---: | ---: | ---: | ---: | ---: |
| a win | 2 | 6 |  | 1 | 3.00 | 90% |
| a loss | 8 | 10 | 4 | 1 | 1.25 |  |
| no peer | 8 |  |  | 1 |  |  |

| Where | ortops | plain |
| --- | ---: | ---: |
| here | 1 ms | 2 ms |
"""
    assert speed_chart.ratios_in(page) == {"GEMMs": [3, 0.5]}


@pytest.mark.parametrize("page", [ROOT / "README.md", DOCS / "performance.md"], ids=name_of)
def test_headline_figures_are_those_of_the_linked_tables(page):
    rows = re.findall(r"^\| \[.*?\]\((\S*performance/\w+\.md)#.*?\|(.*)", page.read_text(), re.MULTILINE)
    assert rows
    for file, cells in rows:
        measured = [float(x) for x in re.findall(r"\| ([\d.]+)(?= \|)", (page.parent / file).read_text())]
        for figure in re.findall(r"[\d.]+", re.sub(r"\(.*?\)", "", cells)):
            rounding = 0.05 if "." in figure else 0.5
            assert any(abs(float(figure) - x) <= rounding for x in measured), f"{figure} is not in {file}"


def test_each_function_has_its_signature_on_a_family_page():
    pages = "".join(page.read_text() for page in DOCS.glob("ops/*.md"))
    assert not [name for name in functional.__all__ if f"\n{name}(" not in pages]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_named_paths_exist(page):
    """A path starts at the root. A source file's name in backticks may leave out its first folders."""
    text = prose_of(page) if page.name == "adding-an-op.md" else page.read_text()  # its code adds files
    paths = re.findall(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./*-]*[\w*]", text)
    names = re.findall(r"`([\w/*]+\.(?:py|h|cc|cu|cuh))`", text)
    patterns = {f"/{path}" for path in paths} | {f"*/{name}" for name in names}
    assert not [pattern for pattern in sorted(patterns) if not fnmatch.filter(FILES, pattern)]
