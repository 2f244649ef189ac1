"""PyTorch's `DistributedDataParallel`, with the options that its tuning guide advises."""

import os
import socket

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from benchmarks.contenders import Trainer
from benchmarks.workloads import ADAM_EPSILON, LEARNING_RATE, MLP, NORM_EPSILON


class Model(nn.Module):
    """Gives the mean loss of a batch."""

    def __init__(self, workload):
        super().__init__()
        self.workload = workload
        self.layers = nn.ModuleList(
            # `F.linear` takes its matrix transposed.
            nn.ParameterDict(
                {k: torch.tensor((x.T if k.endswith("_w") else x).copy()) for k, x in layer.items()}
            )
            for layer in workload.weights()
        )

    def forward(self, batch):
        if isinstance(self.workload, MLP):
            x = batch
            for layer in self.layers:
                x = torch.tanh(_dense(layer, "dense", x))
            return F.mse_loss(x, batch, reduction="sum") / len(batch)
        embeddings, *blocks, output = self.layers
        x = F.embedding(batch[:, :-1], embeddings["tokens"]) + embeddings["positions"]
        for block in blocks:
            qkv = _dense(block, "qkv", _norm(block, "norm1", x))
            x = x + _dense(block, "mix", _attend(qkv, self.workload.heads))
            hidden = F.gelu(_dense(block, "up", _norm(block, "norm2", x)), approximate="tanh")
            x = x + _dense(block, "down", hidden)
        logits = _dense(output, "logits", _norm(output, "norm", x))
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten().long())


def _dense(layer, name, x):
    return F.linear(x, layer[f"{name}_w"], layer[f"{name}_b"])


def _norm(layer, name, x):
    return F.layer_norm(x, x.shape[-1:], layer[f"{name}_w"], layer[f"{name}_b"], NORM_EPSILON)


def _attend(qkv, heads):
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def _join(job):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    host, port = job.addresses[0].split(":")
    # Given no socket, the store would listen on every interface.
    listener = socket.create_server((host, int(port))).detach() if job.index == 0 else None
    store = dist.TCPStore(host, int(port), job.processes, job.index == 0, master_listen_fd=listener)
    backend = "gloo" if job.platform == "cpu" else "nccl"
    dist.init_process_group(backend, store=store, rank=job.index, world_size=job.processes)


def _training_step(model, workload, job):
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, eps=ADAM_EPSILON, fused=True)
    batch = torch.tensor(job.own_rows(workload.batch()), device=next(model.parameters()).device)

    def step():
        optimizer.zero_grad(set_to_none=True)
        loss = model(batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def ddp(workload, job):
    torch.set_num_threads(max(1, os.cpu_count() // job.processes))
    _join(job)
    device = "cpu" if job.platform == "cpu" else "cuda"
    model = nn.parallel.DistributedDataParallel(
        Model(workload).to(device), gradient_as_bucket_view=True, static_graph=True
    )

    def finish(loss):
        dist.all_reduce(loss)
        return float(loss) / job.processes

    return Trainer(_training_step(model, workload, job), finish, f"PyTorch {torch.__version__}")


def one_device(workload, job):
    device = "cpu" if job.platform == "cpu" else "cuda"
    if device == "cuda":
        torch.set_float32_matmul_precision("high")  # TensorFloat-32, which JAX uses by default.
    step = _training_step(Model(workload).to(device), workload, job)
    return Trainer(step, float, f"PyTorch {torch.__version__}")
