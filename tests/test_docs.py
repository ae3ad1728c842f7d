"""The docs agree with the library, and with each other."""

import re
from pathlib import Path

import pytest

from tools import op_reference, speed_chart

ROOT = Path(__file__).parents[1]


def test_the_node_reference_is_current():
    assert op_reference.PAGE.read_text() == op_reference.page(), "run `make docs`"


def test_the_chart_is_current():
    ratios = speed_chart.ratios_in(speed_chart.PAGE.read_text())
    assert speed_chart.fingerprint(ratios) in speed_chart.CHART.read_text(), "run `make docs`"


def test_the_chart_takes_the_fastest_peer_and_keeps_losses():
    page = """## Products

| Work | ortops | torch | fast torch | ortops fp16 | torch / ortops | Share of a copy |
| --- | ---: | ---: | ---: | ---: | ---: | ---: |
| a win | 2 | 6 |  | 1 | 3.00 | 90% |
| a loss | 8 | 10 | 4 | 1 | 1.25 |  |
| no peer | 8 |  |  | 1 |  |  |

| Where | ortops | plain |
| --- | ---: | ---: |
| here | 1 ms | 2 ms |
"""
    assert speed_chart.ratios_in(page) == {"Products": [3, 0.5]}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
