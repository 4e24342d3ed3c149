"""Votes as feedback tools and spreadsheets export them."""

import csv
from pathlib import Path

import openpyxl
import pytest
import xlwt
from data_helpers import prepared, read
from odf import opendocument, table, text

import preftune
from preftune.core.errors import InputError

HEADER = ["Prompt", "Completion", "Label"]
SHEET = [["Feedback for May"], [], HEADER, ["Bond?", "007", 1], ["Sum?", 4, -1], ["Who?", "Me", ""], ["Où?", "Là", 1]]


def votes(*labels):
    return [{"prompt": f"Q{n}", "completion": f"A{n}", "label": label} for n, label in enumerate(labels)]


def said(records):
    return [(row["prompt"], row["answers"][0]["text"], row["answers"][0]["label"]) for row in records]


def labels_of(rows, **settings):
    return [label for *_, label in said(read(rows, **settings))]


def write_xlsx(path, sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)


def write_xls(path, sheets):
    book = xlwt.Workbook()
    for title, rows in sheets.items():
        sheet = book.add_sheet(title)
        for down, row in enumerate(rows):
            for across, value in enumerate(row):
                sheet.write(down, across, value)
    book.save(str(path))


def write_ods(path, sheets):
    book = opendocument.OpenDocumentSpreadsheet()
    for title, rows in sheets.items():
        book.spreadsheet.addElement(sheet := table.Table(name=title))
        for row in rows:
            sheet.addElement(line := table.TableRow())
            for value in row or [""]:
                kind = {"valuetype": "string"} if isinstance(value, str) else {"valuetype": "float", "value": value}
                line.addElement(cell := table.TableCell(**kind))
                cell.addElement(text.P(text=str(value)))
    book.save(str(path))


@pytest.mark.parametrize(("suffix", "write"), [("xlsx", write_xlsx), ("xls", write_xls), ("ods", write_ods)])
def test_a_workbook_with_a_title_and_a_sheet_of_notes(tmp_path, suffix, write):
    write(path := tmp_path / f"votes.{suffix}", {"About": [["Exported on Monday"]], "Votes": SHEET})
    assert said(read(path=path)) == [("Bond?", "007", True), ("Sum?", "4", False), ("Où?", "Là", True)]
    result = preftune.check(data=path)
    assert result["ok"]
    assert {kind: [one["row"] for one in found["rows"]] for kind, found in result["findings"].items()} == {
        "unvoted": [6]
    }


def test_two_sheets_of_votes_need_one_named(tmp_path):
    write_xlsx(path := tmp_path / "a.xlsx", {"May": SHEET, "June": [HEADER, ["Now?", "No", "N"]]})
    with pytest.raises(InputError, match=r"'May', 'June'. Name one in data.sheet"):
        read(path=path)
    assert said(read(path=path, sheet="june")) == [("Now?", "No", False)]


def merged_xlsx(path):
    write_xlsx(path, {"S": [HEADER, ["Q", "A", "Y"], [None, "B", "N"]]})
    book = openpyxl.load_workbook(path)
    book.active.merge_cells("A2:A3")
    book.save(path)


def merged_xls(path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("S")
    sheet.write(0, 0, "Prompt")
    sheet.write_merge(1, 2, 0, 0, "Q")
    for down, row in enumerate([HEADER[1:], ["A", "Y"], ["B", "N"]]):
        for across, value in enumerate(row, 1):
            sheet.write(down, across, value)
    book.save(str(path))


def merged_ods(path):
    """As LibreOffice writes it: blank rows and cells are repeated. Another sheet has a merged cell of its own."""

    def cell(value, **spans):
        made = table.TableCell(valuetype="string", **spans)
        made.addElement(text.P(text=value))
        return made

    def add_row(parent, *cells, **repeats):
        parent.addElement(line := table.TableRow(**repeats))
        for one in (table.TableCell(numbercolumnsrepeated=2), *cells):
            line.addElement(cell(one) if isinstance(one, str) else one)

    book = opendocument.OpenDocumentSpreadsheet()
    book.spreadsheet.addElement(notes := table.Table(name="Notes"))
    add_row(notes, table.TableCell(), cell("May", numberrowsspanned=9))
    book.spreadsheet.addElement(sheet := table.Table(name="Votes"))
    add_row(sheet, numberrowsrepeated=3)
    sheet.addElement(heading := table.TableHeaderRows())
    add_row(heading, *HEADER)
    add_row(sheet, cell("Q", numberrowsspanned=2, numbercolumnsspanned=1), "A", "Y")
    add_row(sheet, table.CoveredTableCell(), "B", "N")
    book.save(str(path))


@pytest.mark.filterwarnings("error::DeprecationWarning:preftune")
@pytest.mark.parametrize(("suffix", "write"), [("xlsx", merged_xlsx), ("xls", merged_xls), ("ods", merged_ods)])
def test_a_prompt_merged_over_its_answers_counts_for_each(tmp_path, suffix, write):
    write(path := tmp_path / f"a.{suffix}")
    assert said(read(path=path)) == [("Q", "A", True), ("Q", "B", False)]


def test_a_stored_run_keeps_its_reading_of_a_merged_cell(tmp_path):
    merged_ods(path := tmp_path / "a.ods")
    assert said(read(path=path, version=2)) == [("Q", "A", True), ("", "B", False)]


def test_the_example_workbook():
    result = preftune.check(data=Path(__file__).parents[2] / "examples" / "feedback.xlsx")
    assert (result["labels"]["desirable"], result["labels"]["undesirable"]) == (120, 120)
    assert result["counts"]["dropped_unvoted"] == 10


@pytest.mark.parametrize(
    "spelling",
    [
        "thumbs_up thumbs_down",
        "Thumbs-Up THUMBSDOWN",
        "👍 👎",
        "👍🏽 👎🏿",
        "1 -1",
        "+1 -1.0",
        "1 0",
        "Y N",
        "good BAD",
    ],
)
def test_the_usual_labels_need_no_setting(spelling):
    assert labels_of(votes(*spelling.split(), "Thumbs Down")) == [True, False, False]


@pytest.mark.parametrize("blank", [None, "", "  ", float("nan")])
def test_a_blank_vote_is_counted_and_is_no_error(blank):
    counts = prepared(votes("Y", blank, "N")).audit.counts
    assert (counts["kept"], counts["dropped_unvoted"]) == (2, 1)


def test_other_labels_take_their_meaning_from_the_setting():
    assert labels_of(votes(5, "4", 3, 1), labels={"good": [4, 5], "bad": 1, "skip": 3}) == [True, True, False]
    assert labels_of(votes("no", "yes"), labels={"good": "no", "bad": "yes"}) == [True, False]
    with pytest.raises(InputError, match="is not a label"):  # one star is not a thumb up
        read(votes(5, 1), labels={"good": 5, "bad": 2})


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (votes("up", "meh", "up"), {"invalid": "drop"}, "would leave only desirable"),
        ([*votes("up"), {"prompt": "Q", "label": "down"}], {"invalid": "drop"}, "every undesirable row"),
        (
            [*votes("up"), {"prompt": "Q", "completion": "long " * 200, "label": "down"}],
            {"overlong": "drop", "max_tokens": 99},
            "every undesirable row",
        ),
    ],
)
def test_dropping_never_removes_a_whole_class(rows, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(rows, **settings)


def test_check_fails_where_a_class_would_be_dropped():
    assert not preftune.check(data={"path": votes("up", "meh"), "invalid": "drop"})["ok"]
    assert preftune.check(data={"path": votes(1, -1), "invalid": "drop"})["labels"]["undesirable"] == 1


def test_decimal_commas_are_numbers_in_a_semicolon_file_and_text_keeps_them(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "prompt;chosen;rejected;score_chosen;score_rejected\nPi?;3,14;3;4,5;-0,25\n"
    )
    assert [(one["text"], one["reward"]) for one in read(path=path)[0]["answers"]] == [("3,14", 4.5), ("3", -0.25)]
    path.write_text("prompt;chosen;rejected;margin;weight\nQ;A;B;0,5;1,5\n")
    assert [(row["margin"], row["weight"]) for row in read(path=path)] == [(0.5, 1.5)]
    path.write_text("prompt;chosen;rejected;score_chosen;score_rejected\nQ;A;B;1.234;0,5\n")
    with pytest.raises(InputError, match=r"line 2: 1.234 could be in the thousands"):
        read(path=path)


@pytest.mark.parametrize("is_plain", [True, False])
def test_quotes_in_a_tsv_survive(tmp_path, is_plain):
    rows = [['"Hi" means what?', 'It is 5" long', "Y"], ['"Open', '"Yes"', "N"]]
    with (path := tmp_path / "a.tsv").open("w", newline="") as file:
        if is_plain:
            file.writelines("\t".join(row) + "\n" for row in (HEADER, *rows))
        else:
            csv.writer(file, delimiter="\t").writerows([HEADER, *rows])
    assert said(read(path=path)) == [(prompt, answer, label == "Y") for prompt, answer, label in rows]


def test_quotes_in_a_tsv_that_may_be_text_are_refused(tmp_path):
    def tsv(*answers, first=HEADER[0]):
        lines = [[first, *HEADER[1:]], *(["Q", answer, "Y"] for answer in answers)]
        (path := tmp_path / "a.tsv").write_text("".join("\t".join(line) + "\n" for line in lines))
        return path

    for answers in (['"Yes, sir"'], ['"Yes, sir"'] * 5 + ["No, sir"], ['"Yes, sir"'] * 5 + ['"No"']):
        with pytest.raises(InputError, match="line 2: the quotes around a cell could be part of its text"):
            read(path=tsv(*answers))
    assert said(read(path=tsv('"Yes, sir"', first=f'"{HEADER[0]}"')))[0][1] == "Yes, sir"
    assert said(read(path=tsv(*['"Yes, sir"'] * 5)))[0][1] == "Yes, sir"
    assert said(read(path=tsv('"Yes"')))[0][1] == '"Yes"'


def test_a_weight_that_is_a_spreadsheets_error_is_counted(tmp_path):
    write_xlsx(tmp_path / "w.xlsx", {"S": [[*HEADER, "Weight"], ["Q", "A", 1, 2], ["R", "B", -1, "#DIV/0!"]]})
    corpus = prepared(path=str(tmp_path / "w.xlsx"))
    assert ([example.weight for example in corpus], corpus.audit.totals["blank_weight"]) == ([2, 1], 1)


def test_labels_can_be_typed_as_people_type_them(command, tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,completion,label\nQ,A,+\nR,B,-\nS,C,?\n")
    status, text, _ = command("check", "--data", path, "data.labels.good=+", "data.labels.bad=-", "data.labels.skip=?")
    assert (status, "labels: 1 desirable, 1 undesirable" in text) == (0, True)
    path.write_text("prompt,completion,label\nQ,A,5\nR,B,1\n")
    with pytest.raises(InputError, match=r"write several in brackets, as \[4,5\]"):
        read(path=path, labels={"good": "4,5", "bad": 1})
    assert command("check", "--data", path, "data.labels.good=[4,5]", "data.labels.bad=1")[0] == 0
