"""A small transformer whose parameters FSDP2 shards over all ranks. Nothing is specific to glaunch.

glaunch --nproc-per-node 2 examples/frameworks/fsdp2.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(device: str) -> None:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(*layers, nn.LayerNorm(16))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(12):
        batch = torch.randn(4, 8, 16, device=device)
        loss = nn.functional.mse_loss(model(batch), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    weights = sum(parameter.full_tensor().abs().sum().item() for parameter in model.parameters())
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: loss {loss:.6f}, weights {weights:.6f}")


if __name__ == "__main__":
    has_gpus = torch.cuda.is_available()
    dist.init_process_group("nccl" if has_gpus else "gloo")
    train("cuda" if has_gpus else "cpu")
    dist.barrier()
    dist.destroy_process_group()
