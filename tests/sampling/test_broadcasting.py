"""Weights over NCCL, with gloo in its place. `tests/test_real_servers.py` has the same against vLLM on GPUs."""

import ctypes
import shutil
import subprocess
import threading
from unittest import mock

import pytest
import tiny
import torch
from online import PROMPTS, assert_replays, graded
from receiving import ROUTES, GlooCommunicator, ReceivingVllm
from runs import SGD, column, weights_in
from scored import engine_for

import preftune
from preftune import InputError, RunError
from preftune.models.rounding import Rounding
from preftune.sampling import broadcasting, nccl
from preftune.sampling.served_weights import blocks_of

USUAL = {"train": {"batch_size": 2, "max_steps": 3}, "optim": SGD, "eval": {"holdout": 0}, "log": {"samples": 1}}
# nccl.h's signatures. Each function keeps its arguments.
LIBRARY = """
#include <stddef.h>
typedef struct { char internal[128]; } Id;
size_t seen[8];
const char* ncclGetErrorString(int status) { return "invalid usage"; }
int ncclGetUniqueId(Id* id) { for (int i = 0; i < 128; i++) id->internal[i] = i; return 0; }
int ncclCommInitRank(void** comm, int size, Id id, int rank) {
  *comm = (void*)(1UL << 40);
  return size == 3 && id.internal[127] == 127 && rank == 1 ? 0 : 5;
}
int ncclBroadcast(void* from, void* to, size_t count, int type, int root, void* comm, void* stream) {
  size_t all[] = {(size_t)from, (size_t)to, count, type, root, (size_t)comm, (size_t)stream};
  for (int i = 0; i < 7; i++) seen[i] = all[i];
  return 0;
}
int ncclAllReduce(void* from, void* to, size_t count, int type, int op, void* comm, void* stream) {
  return ncclBroadcast(from, to, count, type, op, comm, stream);
}
int ncclCommAbort(void* comm) { seen[7] += (size_t)comm; return 0; }
"""


@pytest.fixture
def server(speaker, monkeypatch):
    monkeypatch.setattr(broadcasting, "Communicator", GlooCommunicator)
    with ReceivingVllm(speaker) as running:
        yield running


@pytest.fixture
def served(speaker, server, tmp_path):
    def run(folder="run", sample=(), **settings):
        own = {"count": 4, "max_tokens": 5, "server": server.url, "server_model": "m", "weight_transfer": "nccl"}
        given = {"model": speaker, "data": PROMPTS, "out": tmp_path / folder, "judge": graded}
        return preftune.train(**given | USUAL | settings, sample=own | dict(sample))

    return run


def assert_same_bytes(found, expected):
    assert {name: one.dtype for name, one in found.items()} == {name: one.dtype for name, one in expected.items()}
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_each_step_sends_its_weights_and_a_restart_loses_no_step(served, server, speaker, tmp_path):
    with pytest.raises(RunError, match=r"failed at /update_weights: .*--resume"):  # either side may notice first
        served(callbacks=[lambda line: server.restart() if line["step"] == 2 else None])
    after_two = weights_in(preftune.export(tmp_path / "run", out=tmp_path / "two"))
    server.restart()
    server.posts.clear()
    run = served(resume=True)
    assert_same_bytes(server.received[-1], after_two)
    assert max(column(run, "sampling/logp_gap")) < 1e-4
    assert_replays(run, speaker)
    update = [ROUTES[1], *[ROUTES[2]] * 4, ROUTES[3], "/reset_prefix_cache"]  # an embedding, two blocks and a norm
    assert [path for path, _ in server.posts if path != "/v1/completions"] == [ROUTES[0], *update, *update]


def test_weights_that_are_ignored_or_lost_are_caught(served, server, monkeypatch):
    server.faults.add("ignores_reloads")
    with pytest.raises(RunError, match="accepted the new weights, and does not use them"):
        served()
    server.faults.clear()
    reply, before = server.reply, len(server.received)

    def restarting(path, body):
        if "seed" in body and len(server.received) == before + 2:
            server.restart()
        return reply(path, body)

    monkeypatch.setattr(server, "reply", restarting)
    with pytest.raises(RunError, match=r"lost the weights.*--resume"):
        served("lost", sample={"concurrency": 1})


@pytest.mark.parametrize(
    ("reply", "message"), [({}, r"over 1 seconds \(sample.timeout\)"), ((500, {"error": "not configured"}), "not conf")]
)
def test_a_server_that_never_joins_is_not_waited_for_or_asked_twice(served, server, monkeypatch, reply, message):
    released = threading.Event()
    monkeypatch.setattr(GlooCommunicator, "join", lambda *_: released.wait(60))
    monkeypatch.setattr(server, "reply", lambda path, body: reply)
    with pytest.raises(RunError, match=rf"(?s){message}.*--weight-transfer-config"):
        served(sample={"timeout": 300 if reply else 1})
    released.set()
    assert [path for path, _ in server.posts] == [ROUTES[0]]


def test_what_cannot_go_over_nccl_is_refused_before_training(served, server, monkeypatch, tmp_path):
    with pytest.raises(InputError, match="takes an adapter from its file"):
        served(lora={"rank": 4})
    del server.pages["/openapi.json"]["paths"][ROUTES[0]]
    with pytest.raises(InputError, match="takes no weights over NCCL"):
        served()
    monkeypatch.setattr(broadcasting, "Communicator", nccl.Communicator)
    with pytest.raises(InputError, match="needs a GPU, and this run is on cpu"):
        served(model={"path": server.folder, "device": "cpu"})
    assert not (tmp_path / "run").exists()


def test_what_is_sent_is_what_a_checkpoint_holds(tmp_path):
    """Mixtral's experts are stacked in memory, and apart in its files."""
    engine = engine_for(tiny.model("mixtral"))
    engine.save(tmp_path, Rounding(torch.bfloat16, forward=torch.bfloat16))
    engine.spec = mock.Mock(precision=mock.Mock(compute=torch.bfloat16))
    assert_same_bytes({name: one for block in blocks_of(engine) for name, one in block.items()}, weights_in(tmp_path))


@pytest.mark.skipif(not shutil.which("gcc"), reason="it builds a library with NCCL's signatures")
def test_the_library_gets_whole_pointers_and_the_id_by_value(tmp_path, monkeypatch):
    file = str(tmp_path / "libnccl.so")
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", file], input=LIBRARY, text=True, check=True)
    stand_in = mock.Mock(zeros=lambda size, device: torch.zeros(size))
    stand_in.cuda.Stream.return_value.cuda_stream = 2**41
    monkeypatch.setattr(nccl, "torch", stand_in)
    monkeypatch.setattr(nccl, "_LIBRARY", file)
    member, seen = nccl.Communicator(torch.device("cuda")), (ctypes.c_size_t * 8).in_dll(ctypes.CDLL(file), "seen")
    with pytest.raises(RunError, match="ncclCommInitRank: invalid usage"):
        member.join(member.unique_id(), 0, 3)
    member.join(member.unique_id(), 1, 3)
    assert seen[2:5] == [1, 7, 0]  # the sum of one float32
    member.broadcast([weight := torch.ones(2, 3, dtype=torch.bfloat16)])
    member.abort()
    member.abort()
    assert list(seen) == [weight.data_ptr(), weight.data_ptr(), 6, 9, 0, 2**40, 2**41, 2**40]
