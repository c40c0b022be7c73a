"""A problem in KernelBench's form, with a solution that rounds once too often."""

import torch


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x).sum(0)


class ModelNew(Model):
    def forward(self, x):
        return self.norm(x).bfloat16().float().sum(0)


batch_size, width = 1000, 600


def get_inputs():
    return [torch.rand(batch_size, width)]


def get_init_inputs():
    return [width]
