"""Build torch's DeviceMesh from the layout, and reduce within the tensor- and data-parallel groups.

glaunch --nproc-per-node 4 --tp 2 examples/device_mesh.py
TP_SIZE=2 torchrun --nproc-per-node 4 examples/device_mesh.py
"""

import torch
import torch.distributed as dist

import glaunch


def report(info: glaunch.WorkerInfo) -> None:
    mesh = info.device_mesh("cpu")
    sums = []
    for axis in ("tp", "dp"):
        total = torch.tensor(info.rank)
        dist.all_reduce(total, group=mesh.get_group(axis))
        sums.append(f"{axis} {list(info.groups[axis])} sums to {total.item()}")
    print(f"rank {info.rank}: {', '.join(sums)}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    report(glaunch.worker_info())
    dist.barrier()
    dist.destroy_process_group()
