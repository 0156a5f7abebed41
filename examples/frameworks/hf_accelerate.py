"""A training loop under Accelerate, started without `accelerate launch`. Nothing is specific to glaunch.

glaunch --nproc-per-node 2 examples/frameworks/hf_accelerate.py
"""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train(accelerator: Accelerator) -> None:
    set_seed(0)
    inputs = torch.randn(192, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.05), loader)
    for batch, targets in loader:
        loss = nn.functional.mse_loss(model(batch), targets)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    loss = accelerator.reduce(loss.detach(), "mean")
    weights = sum(parameter.abs().sum().item() for parameter in model.parameters())
    print(
        f"rank {accelerator.process_index} of {accelerator.num_processes}: loss {loss:.6f}, weights {weights:.6f}"
    )


if __name__ == "__main__":
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    train(accelerator)
    accelerator.free_memory()
    accelerator.wait_for_everyone()
    accelerator.end_training()
