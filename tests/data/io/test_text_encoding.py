import gzip
import json
import tracemalloc

import pytest
from data_helpers import prepared, read

from preftune.core.errors import InputError
from preftune.data import DataConfig, announce, check
from preftune.data.io.text_encoding import detect_encoding

HEADER = "prompt,chosen,rejected\r\n"
ASCII_ROWS = f"{'Say it again. ' * 20},Yes,No\r\n" * 1500


def saved(folder, content, name="a.csv"):
    (folder / name).write_bytes(content)
    return folder / name


def chosen(path):
    return [record["answers"][0]["text"] for record in read(path=path)]


@pytest.mark.parametrize(
    "text",
    ["café", "é", "£5", "€5", "it\u2019s", "“so”", "São João não", "Größe für", "naïve œuvre", "20°C ½", "¿Qué año?"],
)
@pytest.mark.parametrize("rows", [1, 300])
def test_a_csv_from_excel_on_windows(tmp_path, text, rows):
    content = HEADER + f"What does it say?,{text},Nothing\r\n" * rows
    assert chosen(saved(tmp_path, content.encode("cp1252"))) == [text] * rows


@pytest.mark.parametrize(
    "row", ["Price?,£5,£6", "a,€5,€6", "Quoi ?,« Été »,« À côté »", "Mitä?,Se on jäätelöä,En tiedä"]
)
def test_short_rows_full_of_accents_or_symbols(tmp_path, row):
    assert chosen(saved(tmp_path, (HEADER + f"{row}\r\n" * 200).encode("cp1252"))) == [row.split(",")[1]] * 200


@pytest.mark.parametrize(("name", "pack"), [("a.csv", bytes), ("a.txt", bytes), ("a.csv.gz", gzip.compress)])
def test_the_first_accent_may_come_late(tmp_path, name, pack):
    content = (HEADER + ASCII_ROWS + "Where?,café,No\r\n").encode("cp1252")
    assert chosen(saved(tmp_path, pack(content), name))[-1] == "café"


def test_detection_does_not_hold_the_file_in_memory(tmp_path):
    path = saved(tmp_path, (HEADER + ASCII_ROWS * 10 + ASCII_ROWS.replace("Yes", "Café") * 10).encode("cp1252"))
    with path.open("rb") as file:
        tracemalloc.start()
        encoding, _ = detect_encoding(file, unicode_only=False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert encoding == "cp1252"
    assert peak < path.stat().st_size / 4


@pytest.mark.parametrize("damaged_first", [True, False])
def test_one_damaged_byte_does_not_turn_utf8_into_cp1252(tmp_path, damaged_first):
    rows = ["Where?,café,No\r\n".encode(), b"When?,no\xe9n,No\r\n"][:: -1 if damaged_first else 1]
    path = saved(tmp_path, HEADER.encode() + b"".join(rows))
    with pytest.raises(InputError, match=f"line {2 if damaged_first else 3}: .*damaged or not UTF-8"):
        read(path=path)
    assert prepared(path=path, invalid="drop").canonical(0)["answers"][0]["text"] == "café"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Сегодня хорошая погода"),
        ("cp1253", "Καλημέρα σας φίλοι"),
        ("cp932", "今日はいい天気です"),
        ("gbk", "今天天气很好"),
        ("cp1250", "Zażółć gęślą jaźń"),
    ],
)
def test_other_code_pages_are_refused(tmp_path, encoding, text):
    with pytest.raises(InputError, match=r"line 2: .*Save the file as UTF-8"):
        read(path=saved(tmp_path, (HEADER + f"{text}?,{text},{text}!\r\n").encode(encoding)))


def test_a_code_page_that_passes_for_cp1252_is_shown_as_it_was_read(tmp_path):
    path = saved(tmp_path, (HEADER + "Is it so?,Hayir değil,No\r\n").encode("cp1254"))
    (warning,) = check(DataConfig(path=path), None, context=None)["warnings"]
    assert "Hayir deðil" in warning
    assert "If that looks wrong, save it as CSV UTF-8" in warning


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_check_and_the_start_of_a_run_name_the_encoding(tmp_path, command, caplog, encoding):
    path = saved(tmp_path, (HEADER + "Where?,café,No\r\n").encode(encoding))
    assert f"encoding {encoding}" in command("check", "--data", path)[1]
    result = json.loads(command("check", "--data", path, "--json")[1])
    assert result["sources"][0]["encoding"] == encoding
    assert len(result["warnings"]) == (encoding == "cp1252")
    announce(prepared(path=path), "data")
    assert f"encoding {encoding}" in caplog.text
