import re
import runpy
from pathlib import Path

from preftune.data.audit.findings import FINDINGS

ROOT = Path(__file__).parents[1]


def test_the_config_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "config_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/config_reference.py"


def test_links_between_pages_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_kind_of_finding_is_explained():
    page = (ROOT / "docs" / "check.md").read_text(encoding="utf-8")
    assert [kind for kind in FINDINGS if f"`{kind}`" not in page] == []


def test_nothing_says_to_install_preftune_by_name():
    """The name is not ours on PyPI, so it could install a stranger's package."""
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("src/**/*.py"), *ROOT.glob("examples/**/*.py")]
    by_name = re.compile(r"pip install (-\S+ )*\W?preftune\b|preftune\[")
    assert [file.name for file in files if by_name.search(file.read_text(encoding="utf-8"))] == []
