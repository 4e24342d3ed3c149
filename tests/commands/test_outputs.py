"""`export`, `score` and `report` never replace what is not theirs."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from runs import assert_same_weights

import preftune
from preftune.commands import score
from preftune.folders import model_folder

SCORE = "score", "--model", "m", "--data", "good.jsonl", "--out"
KILLED_EXPORT = """
import os, sys, preftune
from preftune.exporting.rescoring import Rescoring
Rescoring.finish = lambda *_: os._exit(9)
preftune.export(sys.argv[1], out=sys.argv[2], dtype="bf16")
"""


def meanwhile(monkeypatch, module, name, work):
    original = getattr(module, name)

    def interleaved(*arguments):
        monkeypatch.setattr(module, name, original)
        work()
        return original(*arguments)

    monkeypatch.setattr(module, name, interleaved)


@pytest.mark.parametrize("exists", [False, True])
def test_an_export_leaves_what_appeared_meanwhile_and_refuses_a_second_one(train, tmp_path, monkeypatch, exists):
    run, out = train(), tmp_path / "outs" / "out"
    (out if exists else out.parent).mkdir(parents=True)

    def intrude():
        with pytest.raises(preftune.InputError, match="Another command is writing"):
            preftune.export(run, out=out)
        out.mkdir(exist_ok=True)
        (out / "notes.txt").write_text("mine")

    meanwhile(monkeypatch, model_folder, "write_card", intrude)
    with pytest.raises(preftune.InputError, match="is not empty"):
        preftune.export(run, out=out)
    assert sorted(out.parent.rglob("*")) == [out, out / "notes.txt"]


def test_an_export_goes_through_a_link_and_into_the_current_folder(train, command, tmp_path, monkeypatch):
    run = train()
    for name in ("linked", "current"):
        (tmp_path / name).mkdir()
    for link, target in (("link", "linked"), ("dangling", "absent")):
        (tmp_path / link).symlink_to(target)
        preftune.export(run, out=tmp_path / link)
        assert (tmp_path / link).is_symlink()
        assert_same_weights(tmp_path / target, run.model_path)
    monkeypatch.chdir(tmp_path / "current")
    assert command("export", run.path, "--out", ".")[0] == 0
    assert sorted(os.listdir()) == sorted(os.listdir(run.model_path))


def test_an_export_that_was_killed_while_rescoring_can_be_repeated(train, tmp_path):
    out = tmp_path / "outs" / "out"
    run = train(eval={"data": tiny.write_rows(tmp_path / "held.jsonl", tiny.pairs(4, 1)), "samples": 0})
    assert subprocess.run([sys.executable, "-c", KILLED_EXPORT, run.path, out], check=False).returncode == 9
    assert (preftune.export(run, out=out, dtype="bf16") / "rescoring.json").exists()
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
def test_weights_are_as_readable_as_other_files(train, tmp_path, lora):
    before = os.umask(0o027)
    try:
        run = train(lora=lora)
        folders = run.model_path, preftune.export(run, out=tmp_path / "out", dtype="bf16")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for folder in folders for file in folder.iterdir()} == {0o640}


def test_score_leaves_a_file_that_appeared_meanwhile_and_keeps_its_work(here, command, monkeypatch):
    meanwhile(monkeypatch, score, "_append", lambda: Path("s.jsonl").write_text("mine"))
    status, _, said = command(*SCORE, "s.jsonl")
    assert (status, Path("s.jsonl").read_text(), "s.jsonl-2" in said) == (1, "mine", True)
    assert len(Path("s.jsonl-2").read_text().splitlines()) == 4


def test_score_goes_through_a_link_and_refuses_a_folder(here, command):
    Path("link").symlink_to("elsewhere.jsonl")
    assert (command(*SCORE, "link")[0], Path("link").is_symlink(), Path("elsewhere.jsonl").is_file()) == (0, True, True)
    assert command(*SCORE, ".")[0] == 2


def test_a_failed_write_of_scores_names_the_file(here, command, monkeypatch):
    def full(path, *arguments, opened=Path.open, **options):
        if path.name.startswith(".s.jsonl"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return opened(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", full)
    status, _, said = command(*SCORE, "s.jsonl")
    assert (status, "Cannot write s.jsonl: No space left" in said, list(here.glob("*s.jsonl*"))) == (1, True, [])


def test_a_report_replaces_only_a_report(train, command, tmp_path):
    run, data, page = train().path, tmp_path / "pairs.jsonl", tmp_path / "page.html"
    (link := tmp_path / "link.html").symlink_to(data)
    (own := tmp_path / "own.html").write_text("<!doctype html><title>Mine</title>")
    for file in (data, link, own, run / "run.json"):
        before = file.read_bytes()
        status, _, said = command("report", run, "--out", file)
        assert (status, "is no report" in said, file.read_bytes()) == (2, True, before)
    assert [command("report", run, "--out", page)[0] for _ in range(2)] == [0, 0]
