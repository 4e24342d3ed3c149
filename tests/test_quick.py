"""tests/quick.txt, the list that `scripts/test.sh --quick` runs, is valid and touches every part."""

from pathlib import Path

TESTS = Path(__file__).parent
LISTED = [line.partition("::") for line in (TESTS / "quick.txt").read_text(encoding="utf-8").splitlines()]


def test_every_listed_test_exists():
    for file, _, test in LISTED:
        source = (TESTS.parent / file).read_text(encoding="utf-8")
        assert not test or f"def {test.partition('[')[0]}(" in source, f"{file} has no {test}"


def test_every_folder_of_tests_is_listed():
    folders = {file.parent for file in TESTS.rglob("test_*.py")}
    assert folders == {(TESTS.parent / file).parent for file, _, _ in LISTED}
