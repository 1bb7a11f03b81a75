"""Trains a small MoE model with its experts sharded across ranks, and FSDP2 for its other parameters.

torchrun --nproc-per-node 2 examples/expert_parallel.py
"""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import moe_compile
from moe_compile.parallel import clip_grad_norm_, parameter_groups

H, TOKEN_COUNT, STEP_COUNT = 32, 64, 30


class ResidualMoEBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.moe = nn.LayerNorm(H), moe_compile.nn.MoE(H, 64, num_experts=8, top_k=2)

    def forward(self, x):
        return x + self.moe(self.norm(x))


def main():
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)  # the same weights on every rank
    model = nn.Sequential(ResidualMoEBlock(), ResidualMoEBlock()).to(device)
    moe_compile.parallelize(model, mesh, (torch.randn(TOKEN_COUNT, H, device=device),))
    for block in model:
        block.compile(backend="moe")
    for module in (*model, model):
        fully_shard(module, mesh=mesh, ignored_params=moe_compile.expert_parameters(model))
    optimizer = torch.optim.AdamW(parameter_groups(model), lr=1e-2)

    torch.manual_seed(1 + dist.get_rank())  # different tokens on each rank
    for step in range(1, STEP_COUNT + 1):
        x = torch.randn(TOKEN_COUNT, H, device=device)
        loss = F.mse_loss(model(x), x + x.roll(1, -1).tanh())
        (loss + sum(block.moe.aux_loss for block in model)).backward()
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    with tempfile.TemporaryDirectory() as local_directory:
        directories = [local_directory]
        dist.broadcast_object_list(directories)
        dcp.save(model.state_dict(), checkpoint_id=directories[0])  # loadable at any world size that divides E
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
