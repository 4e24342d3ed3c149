import pytest
from servers import Mock, chat

import preftune
from preftune.sampling.client import Client
from preftune.sampling.config import SampleConfig

FOR_OPENAI = {
    "OPENAI_API_KEY": "sk-private",
    "OPENAI_ADMIN_KEY": "admin-private",
    "OPENAI_ORG_ID": "org-private",
    "OPENAI_PROJECT_ID": "project-private",
    "OPENAI_CUSTOM_HEADERS": "Authorization: Bearer gate-private\nX-Gate: private",
}


def sample_through(server, out):
    settings = {"server": server.url, "server_model": "m", "count": 1}
    return preftune.sample(data=[{"prompt": "Hi"}], out=out, sample=settings)


@pytest.mark.parametrize("own", ["", "its-own-key"])
def test_another_server_hears_nothing_that_is_meant_for_openai(tmp_path, monkeypatch, own):
    for name, value in (FOR_OPENAI | {"PREFTUNE_SAMPLE_KEY": own, "PREFTUNE_JUDGE_KEY": "judge-private"}).items():
        monkeypatch.setenv(name, value)
    with Mock(lambda path, body: chat("Hello.")) as server:
        sample_through(server, tmp_path / "out.jsonl")
    assert ("private" in server.heard, server.keys) == (False, {f"Bearer {own or 'none'}"})


@pytest.mark.parametrize(
    ("address", "key"),
    [
        ("https://api.openai.com/v1", "sk-private"),
        ("https://eu.api.openai.com", "sk-private"),
        ("http://api.openai.com/v1", "none"),
        ("https://api.openai.com.example/v1", "none"),
        ("https://example.invalid/api.openai.com", "none"),
    ],
)
def test_which_key_a_client_holds(monkeypatch, address, key):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    assert Client(SampleConfig(server=address), "sample")._openai.api_key == key  # it sends nothing


def test_a_key_that_a_server_echoes_reaches_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFTUNE_SAMPLE_KEY", "its-own-key")
    with Mock(lambda path, body: chat("You sent its-own-key.")) as server:
        assert "You sent [key]." in sample_through(server, tmp_path / "out.jsonl").read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        ["sample", "sample=URL"],
        ["sample", "sample.sever=URL"],
        ["sample", "sample.count=URL"],
        ["sample", "--judge", "URL"],
        ["sample", "URL"],
        ["sweep", "--over", "judge.server=URL"],
    ],
)
@pytest.mark.parametrize("url", ["http://me:hunter2@127.0.0.1/v1", "http://me:a/hunter2@127.0.0.1"])
def test_a_password_in_an_address_is_never_shown(here, command, arguments, url):
    given = (argument.replace("URL", url) for argument in arguments)
    status, out, err = command(*given, "--model", "m", "--data", "good.jsonl", "--out", "s.jsonl")
    assert (status, "hunter2" in out + err) == (2, False), err
