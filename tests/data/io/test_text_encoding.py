import gzip
import json

import pytest
from data_helpers import jsonl, pair, prepared, read

from preftune.core.errors import InputError
from preftune.data import DataConfig
from preftune.data.prompts import read_prompts

HEADER = "prompt,chosen,rejected\r\n"
TEXTS = {
    "cp1252": "São João, “café” à €5",
    "cp1254": "Öyle değil, şöyle",
    "cp1250": "Příliš žluťoučký kůň",
    "cp1251": "Сегодня хорошая погода",
    "cp932": "今日はいい天気です",
}


def saved(folder, content, name="a.csv"):
    (folder / name).write_bytes(content)
    return folder / name


def chosen(path, **settings):
    return [record["answers"][0]["text"] for record in read(path=path, **settings)]


@pytest.mark.parametrize("encoding", TEXTS)
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.jsonl"])
def test_a_code_page_is_refused_until_it_is_named(tmp_path, encoding, name):
    text = TEXTS[encoding]
    content = json.dumps(pair(chosen=text), ensure_ascii=False) if "json" in name else f'{HEADER}Well?,"{text}",No'
    path = saved(tmp_path, (gzip.compress if "gz" in name else bytes)(content.encode(encoding)), name)
    with pytest.raises(InputError, match=r"line \d: .*data\.encoding"):
        read(path=path)
    assert chosen(path, encoding=encoding) == [text]


def test_unicode_files_beside_it_stay_unicode(tmp_path):
    text = TEXTS["cp1254"]
    paths = [saved(tmp_path, f'{HEADER}a,"{text}",b'.encode(kind), f"{kind}.csv") for kind in ("cp1254", "utf-16")]
    assert chosen([*paths, jsonl(tmp_path / "a.jsonl", [pair(chosen=text)])], encoding="cp1254") == [text] * 3


def test_another_code_page_is_another_entry_in_the_cache(tmp_path):
    path = saved(tmp_path, f"{HEADER}a,değil,b".encode("cp1254"))
    found = [prepared(path=path, encoding=name).canonical(0)["answers"][0]["text"] for name in ("cp1252", "cp1254")]
    assert found == ["deðil", "değil"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("p.txt", "değil"), ("p.csv", "prompt\ndeğil"), ("p.csv", "prompt,gold\na,değil"), ("p.csv", "prompt,değil\na,b")],
)
def test_files_of_prompts(tmp_path, name, content):
    path = saved(tmp_path, content.encode("cp1254"), name)
    with pytest.raises(InputError, match=r"data\.encoding"):
        read_prompts(DataConfig(path=path), None, context=None)
    (prompt,) = read_prompts(DataConfig(path=path, encoding="windows-1254"), None, context=None)
    assert "değil" in str(prompt.columns)


@pytest.mark.parametrize("name", ["turkish", "zlib"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(ValueError, match="no encoding is called"):
        DataConfig(encoding=name)


def test_a_damaged_byte_spoils_its_own_row_alone(tmp_path):
    path = saved(tmp_path, HEADER.encode() + b"When?,no\xe9n,No\r\n" + "Where?,café,No\r\n".encode())
    with pytest.raises(InputError, match=r"line 2: .*damaged"):
        read(path=path)
    assert prepared(path=path, invalid="drop").canonical(0)["answers"][0]["text"] == "café"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_check_names_the_encoding(tmp_path, command, encoding):
    path = saved(tmp_path, (HEADER + "Where?,café,No\r\n").encode(encoding))
    result = json.loads(command("check", "--data", path, "--json", "data.encoding=cp1252")[1])
    assert (result["sources"][0]["encoding"], result["warnings"]) == (encoding, [])
