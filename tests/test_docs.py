import re
import runpy
from pathlib import Path

from preftune.data.audit.findings import FINDINGS

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]


def test_the_config_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "config_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/config_reference.py"


def test_the_python_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "python_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/python_reference.py"


def anchors(page):
    """Return the names that GitHub gives to a page's headings."""
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


def test_links_between_pages_lead_to_a_file_and_a_heading():
    broken, count = [], 0
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target, count = page.parent / name if name else page, count + 1
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert count > 100
    assert broken == []


def test_the_readme_and_the_list_of_guides_link_to_every_page():
    readme, guides = ((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/guides/README.md"))
    assert [page.name for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)}" not in readme] == []
    assert [page.name for page in ROOT.glob("docs/guides/*.md") if f"({page.name})" not in guides] == ["README.md"]


def test_every_kind_of_finding_is_explained():
    page = (ROOT / "docs" / "check.md").read_text(encoding="utf-8")
    assert [kind for kind in FINDINGS if f"`{kind}`" not in page] == []


def test_nothing_says_to_install_preftune_by_name():
    """The name is not ours on PyPI, so it could install a stranger's package."""
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("src/**/*.py"), *ROOT.glob("examples/**/*.py")]
    by_name = re.compile(r"pip install (-\S+ )*\W?preftune\b|preftune\[")
    assert [file.name for file in files if by_name.search(file.read_text(encoding="utf-8"))] == []
