import re
from pathlib import Path

import pytest

import pcaunet

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_test_that_the_papers_page_names_exists():
    defined = {name for path in ROOT.glob("tests/*.py") for name in re.findall(r"def (test_\w+)", path.read_text())}
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/papers.md").read_text()))
    assert named
    assert named <= defined


def test_every_key_of_the_plan_is_documented():
    page = (ROOT / "docs/plan.md").read_text()
    names = {key.rpartition(".")[2] for key in pcaunet.Plan.key_types()}
    assert {name for name in names if not re.search(rf"\b{name}\b", page)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_what_it_says():
    assert [getattr(pcaunet, name).__name__ for name in pcaunet.__all__] == pcaunet.__all__
