"""PyTorch's DDP and FSDP2, with the options that its tuning guide advises."""

import functools
import os
import socket

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from benchmarks.contenders import Trainer
from benchmarks.workloads import ADAM_EPSILON, LEARNING_RATE, MLP, NORM_EPSILON

# Of 0.25, 1, 4 and the default of 25 this is the fastest, on the link by over a quarter.
BUCKET_MEGABYTES = 1


class Layer(nn.Module):
    """Applies a function of weights. FSDP2 gathers each module's weights when it is called."""

    def __init__(self, function, weights):
        super().__init__()
        self.function = function
        for name, x in weights.items():  # `F.linear` takes its matrix transposed.
            x = x.T if name.endswith("_w") else x
            self.register_parameter(name, nn.Parameter(torch.tensor(x.copy())))

    def forward(self, x):
        return self.function(self, x)


class Model(nn.Module):
    """Gives the mean loss of a batch."""

    def __init__(self, workload):
        super().__init__()
        self.is_mlp = isinstance(workload, MLP)
        if self.is_mlp:
            functions = [_tanh_layer] * workload.layers
        else:
            block = functools.partial(_block, heads=workload.heads)
            functions = [_embed, *[block] * workload.layers, _logits]
        self.layers = nn.Sequential(*map(Layer, functions, workload.weights()))

    def forward(self, batch):
        if self.is_mlp:
            return F.mse_loss(self.layers(batch), batch, reduction="sum") / len(batch)
        logits = self.layers(batch[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten().long())


def _tanh_layer(layer, x):
    return torch.tanh(_dense(layer, "dense", x))


def _embed(layer, tokens):
    return F.embedding(tokens, layer.tokens) + layer.positions


def _block(layer, x, heads):
    qkv = _dense(layer, "qkv", _norm(layer, "norm1", x))
    x = x + _dense(layer, "mix", _attend(qkv, heads))
    hidden = F.gelu(_dense(layer, "up", _norm(layer, "norm2", x)), approximate="tanh")
    return x + _dense(layer, "down", hidden)


def _logits(layer, x):
    return _dense(layer, "logits", _norm(layer, "norm", x))


def _dense(layer, name, x):
    return F.linear(x, getattr(layer, f"{name}_w"), getattr(layer, f"{name}_b"))


def _norm(layer, name, x):
    return F.layer_norm(
        x, x.shape[-1:], getattr(layer, f"{name}_w"), getattr(layer, f"{name}_b"), NORM_EPSILON
    )


def _attend(qkv, heads):
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def _device(job):
    return "cpu" if job.platform == "cpu" else "cuda"


def _join(job):
    if dist.is_initialized():
        return
    torch.set_num_threads(max(1, os.cpu_count() // job.processes))
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = job.interface or loopback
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


def _distributed_trainer(model, workload, job):
    def finish(loss):
        dist.all_reduce(loss)
        return float(loss) / job.processes

    return Trainer(_training_step(model, workload, job), finish, f"PyTorch {torch.__version__}")


def _ddp_model(workload, job):
    _join(job)
    return nn.parallel.DistributedDataParallel(
        Model(workload).to(_device(job)),
        gradient_as_bucket_view=True,
        static_graph=True,
        bucket_cap_mb=BUCKET_MEGABYTES,
    )


def ddp(workload, job):
    return _distributed_trainer(_ddp_model(workload, job), workload, job)


def ddp_compiled(workload, job):
    """Compiled outside DDP, so that Dynamo splits the graph at the buckets and they overlap."""
    torch.compiler.reset()  # Or a second workload would be compiled for dynamic shapes.
    return _distributed_trainer(torch.compile(_ddp_model(workload, job)), workload, job)


def fsdp2(workload, job):
    """It keeps the gathered weights for the backward pass, which saves a second gather."""
    from torch.distributed.fsdp import fully_shard

    _join(job)
    mesh = dist.device_mesh.init_device_mesh(_device(job), (job.processes,))
    model = Model(workload).to(_device(job))
    for module in *model.layers, model:
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return _distributed_trainer(model, workload, job)


def one_device(workload, job):
    device = _device(job)
    if device == "cuda":
        torch.set_float32_matmul_precision("high")  # TensorFloat-32, which JAX uses by default.
    step = _training_step(Model(workload).to(device), workload, job)
    return Trainer(step, float, f"PyTorch {torch.__version__}")
