"""A feed-forward block split over all ranks of a DeviceMesh. Nothing is specific to glaunch.

glaunch --nproc-per-node 2 examples/frameworks/tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def train(device: str) -> None:
    mesh = init_device_mesh(device, (dist.get_world_size(),), mesh_dim_names=("tp",))
    torch.manual_seed(0)  # The ranks of a tensor-parallel group share their batches too.
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)).to(device)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(12):
        batch = torch.randn(32, 16, device=device)
        loss = nn.functional.mse_loss(model(batch), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    weights = sum(parameter.full_tensor().abs().sum().item() for parameter in model.parameters())
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: loss {loss.item():.6f}, weights {weights:.6f}")


if __name__ == "__main__":
    has_gpus = torch.cuda.is_available()
    dist.init_process_group("nccl" if has_gpus else "gloo")
    train("cuda" if has_gpus else "cpu")
    dist.barrier()
    dist.destroy_process_group()
