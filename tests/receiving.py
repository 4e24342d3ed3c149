"""vLLM's routes for taking weights over NCCL, with gloo in NCCL's place."""

import base64
import os
import tempfile
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist
from servers import TinyVllm

ROUTES = "/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/finish_weight_update"


class GlooCommunicator:
    """What `sampling/nccl.py` offers. The unique id names a file to meet at."""

    def __init__(self, device=None):
        self.group = None

    def unique_id(self):
        return uuid.uuid4().bytes * 8

    def join(self, unique_id, rank, size):
        store = dist.FileStore(os.path.join(tempfile.gettempdir(), f"preftune-{unique_id[:16].hex()}"), size)
        store.set_timeout(timedelta(seconds=20))
        self.group = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=20))

    def broadcast(self, tensors):
        for tensor in tensors:
            self.group.broadcast(tensor, 0).wait()

    def abort(self):
        self.group = None


class ReceivingVllm(TinyVllm):
    """One worker, which holds the order of the calls as vLLM does. `received` has each update's tensors."""

    def __init__(self, folder):
        super().__init__(folder)
        self.pages["/openapi.json"]["paths"] |= {route: {} for route in ROUTES}
        self.pages["/get_world_size"] = {"world_size": 1}
        self.received = []

    def restart(self):
        super().restart()
        self.worker, self.update = None, None

    def _reply(self, path, body):
        if path not in ROUTES:
            return super()._reply(path, body)
        if path == "/init_weight_transfer_engine":
            group, self.worker = body["init_info"], GlooCommunicator()
            unique_id = base64.b64decode(group["nccl_unique_id_b64"], validate=True)
            assert (group["packed"], len(unique_id)) == (False, 128)
            self.worker.join(unique_id, group["rank_offset"], group["world_size"])
        elif (self.update is None) != (path == "/start_weight_update"):
            return 500, {"error": "out of order"}
        elif path == "/start_weight_update":
            self.update = {}
        elif self.worker is None:
            return 500, {"error": "NCCL weight transfer not initialized"}
        elif path == "/update_weights":
            described = (body["update_info"][key] for key in ("names", "dtype_names", "shapes"))
            for name, dtype, shape in zip(*described, strict=True):
                self.update[name] = torch.empty(shape, dtype=getattr(torch, dtype))
                self.worker.broadcast([self.update[name]])
        else:
            if "ignores_reloads" not in self.faults:
                self.models["m"].tie_weights()
                self.models["m"].load_state_dict(self.update, strict=False)
            self.received.append(self.update)
            self.update = None
        return {"message": "done"}
