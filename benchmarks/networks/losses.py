"""A loss whose logits are most of a step's memory."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.networks.network import Network, network


@network("loss")
def linear_cross_entropy_train(n):
    tokens, width, vocabulary = n(32768, 16), n(2048, 32), n(128256, 512)
    net = nn.Linear(width, vocabulary, bias=False)
    net.hidden = nn.Parameter(torch.randn(tokens, width))
    args = (torch.randint(vocabulary, (tokens,)),)
    return Network(lambda y: F.cross_entropy(net(net.hidden).float(), y), args, net.bfloat16(), trains=True)
