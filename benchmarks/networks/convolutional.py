"""Three more convolutional models, each in the default layout and in channels-last."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.networks.network import Network, network
from benchmarks.networks.standard import BF16, classifier, from_transformers


def in_both_layouts(builder):
    for suffix, is_channels_last in (("", False), ("_channels_last", True)):
        network("convolutional", builder.__name__ + suffix)(functools.partial(builder, is_channels_last))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        halves = [
            (nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)) for width in (inputs, outputs)
        ]
        self.main = nn.Sequential(*halves[0], *halves[1])
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x):
        return self.skip(x) + self.main(x)


@in_both_layouts
def image_decoder_infer(is_channels_last, n):
    """A diffusion model's decoder: convolutions, group norms and upsampling."""
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    layers = [nn.Conv2d(4, 512, 3, padding=1), Residual(512, 512)]
    for inputs, outputs in ((512, 256), (256, 128)):
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(inputs, inputs, 3, padding=1), Residual(inputs, outputs)]
    net = nn.Sequential(*layers, nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, padding=1))
    latents = torch.randn(n(8), 4, n(64), n(64), dtype=BF16)
    return Network(net, (latents.to(memory_format=layout),), net.to(BF16, memory_format=layout).eval())


@in_both_layouts
def mobilenet_train(is_channels_last, n):
    """MobileNetV1: depthwise and pointwise convolutions, with batch norms."""
    net = from_transformers("MobileNetV1ForImageClassification", num_labels=1000, tf_padding=False)
    return classifier(net, n(96), n(224, 64), torch.channels_last if is_channels_last else torch.contiguous_format)


class VolumeUNet(nn.Module):
    def __init__(self):
        super().__init__()

        def stage(inputs, outputs):
            return nn.Sequential(nn.Conv3d(inputs, outputs, 3, padding=1), nn.BatchNorm3d(outputs), nn.ReLU())

        self.down = nn.ModuleList([stage(8, 32), stage(32, 64)])
        self.middle = stage(64, 128)
        self.widen = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in (64, 32))
        self.up = nn.ModuleList(stage(2 * width, width) for width in (64, 32))
        self.head = nn.Conv3d(32, 8, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool3d(skips[-1], 2)
        x = self.middle(x)
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat((skips.pop(), widen(x)), 1))
        return self.head(x)


@in_both_layouts
def unet_3d_train(is_channels_last, n):
    """A U-Net that segments volumes: 3-D convolutions with biases, pooling, and skip connections."""
    layout = torch.channels_last_3d if is_channels_last else torch.contiguous_format
    net, sides = VolumeUNet().to(memory_format=layout), [n(96, 8)] * 3
    args = torch.randn(n(4), 8, *sides).to(memory_format=layout), torch.randint(8, (n(4), *sides))
    return Network(lambda x, y: F.cross_entropy(net(x), y), args, net, trains=True, autocast=True)
