"""PyTorch versions of the benchmarked networks. Needs the ``bench`` extra."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn


def _make_conv_bn(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    padding = kernel_size // 2
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


def _make_conv_bn_relu6(in_channels: int, out_channels: int, **conv_options: int) -> nn.Module:
    conv_bn = _make_conv_bn(in_channels, out_channels, **conv_options)
    return nn.Sequential(conv_bn, nn.ReLU6(inplace=True))


def convert_images_to_rgb(images: torch.Tensor) -> torch.Tensor:
    """Expand (batch, height, width) gray ``images`` to NCHW, in channels-last memory format."""
    return images[:, None].expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


class _BasicBlock(nn.Module):
    """ResNet's residual block. It halves the resolution if it doubles the channel count."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1, self.bn1 = _make_conv_bn(
            in_channels, out_channels, kernel_size=3, stride=stride
        )
        self.conv2, self.bn2 = _make_conv_bn(out_channels, out_channels, kernel_size=3)
        self.downsample = (
            _make_conv_bn(in_channels, out_channels, stride=stride) if stride > 1 else nn.Identity()
        )

    def forward(self, feature_maps: torch.Tensor) -> torch.Tensor:
        residual = self.bn2(self.conv2(torch.relu_(self.bn1(self.conv1(feature_maps)))))
        return torch.relu_(residual + self.downsample(feature_maps))


class ResNet18(nn.Sequential):
    """ResNet-18 with timm's parameter names, so that timm's checkpoint loads."""

    def __init__(self, class_count: int = 2) -> None:
        super().__init__()
        self.conv1, self.bn1 = _make_conv_bn(3, 64, kernel_size=7, stride=2)
        self.pool = nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(3, stride=2, padding=1))
        for stage, width in enumerate((64, 128, 256, 512), start=1):
            blocks = [_BasicBlock(max(width // 2, 64), width), _BasicBlock(width, width)]
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.global_pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.fc = nn.Linear(512, class_count)


def _make_alexnet() -> nn.Module:
    """Return DCNet's backbone: AlexNet with batch norm and 512 outputs."""
    convs = [
        nn.Conv2d(3, 96, kernel_size=11, stride=4),
        nn.Conv2d(96, 256, kernel_size=5, padding=2, groups=2),
        nn.Conv2d(256, 384, kernel_size=3, padding=1),
        nn.Conv2d(384, 384, kernel_size=3, padding=1, groups=2),
        nn.Conv2d(384, 256, kernel_size=3, padding=1, groups=2),
    ]
    layers = []
    for stage, conv in enumerate(convs, start=1):
        layers += [conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(inplace=True)]
        if stage in (1, 2):
            layers.append(nn.LocalResponseNorm(5))
        if stage in (1, 2, 5):
            layers.append(nn.MaxPool2d(3, stride=2))
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Linear(9216, 4096),
        nn.ReLU(),
        nn.Linear(4096, 4096),
        nn.ReLU(),
        nn.Linear(4096, 512),
    )


class _TransformerBlock(nn.Module):
    """A DINOv2 block. It omits the layer scales, which can be merged into the weights."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(384), nn.Linear(384, 3 * 384))
        self.projection = nn.Linear(384, 384)
        self.mlp = nn.Sequential(
            nn.LayerNorm(384), nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        # Shape (3, batch, heads, tokens, head_width).
        qkv = self.qkv(tokens).view(-1, 257, 3, 6, 64).permute(2, 0, 3, 1, 4)
        attention = nn.functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2])
        tokens = tokens + self.projection(attention.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class Dinov2(nn.Module):
    """A ViT-S/14 with the compute cost of DINOv2. It cannot load DINOv2's checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, 384, kernel_size=14, stride=14)
        self.position_embeddings = nn.Parameter(torch.rand(257, 384))
        self.blocks = nn.Sequential(*(_TransformerBlock() for _ in range(12)), nn.LayerNorm(384))

    def embed_patches(self, images: torch.Tensor) -> torch.Tensor:
        """Return (batch, 257, 384) tokens. A copy of the first patch replaces the class token."""
        tokens = self.patch_embedding(images).flatten(2).transpose(1, 2)
        return torch.cat([tokens[:, :1], tokens], dim=1) + self.position_embeddings

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.blocks(self.embed_patches(images)).mean(dim=1)


def _make_depthwise_projection(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    """Return the depthwise and projection layers of an inverted residual block."""
    depthwise = _make_conv_bn_relu6(
        in_channels, in_channels, kernel_size=3, stride=stride, groups=in_channels
    )
    return nn.Sequential(depthwise, _make_conv_bn(in_channels, out_channels))


def _make_level_branch(level: int, channel_count: int) -> nn.Module:
    """Return the layers that reduce the feature maps of ``level`` to ``2 * level`` features."""
    size = 224 // 2**level
    return nn.Sequential(
        _make_conv_bn_relu6(channel_count, 1), nn.Flatten(), nn.Linear(size**2, 2 * level)
    )


class _MdaBn(nn.Module):
    """MDA-BN, or only its boosted network if not ``has_aggregation``."""

    WIDTHS = (16, 24, 24, 32, 32, 64, 64, 96, 96, 160, 160, 320)
    STRIDES = (2, 1, 2, 1, 2, 1, 1, 1, 2, 1, 1)
    LEVEL_WIDTHS = (96, 144, 192, 576, 1280)
    LEVEL_FEATURE_COUNT = 30  # over the five levels

    def __init__(self, has_aggregation: bool) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            _make_conv_bn_relu6(3, 32, kernel_size=3, stride=2),
            _make_conv_bn_relu6(32, 32, kernel_size=3, groups=32),
            _make_conv_bn(32, 16),
        )
        self.expansions = nn.ModuleList(
            _make_conv_bn_relu6(width, 6 * width) for width in self.WIDTHS[:-1]
        )
        block_shapes = zip(self.WIDTHS[:-1], self.WIDTHS[1:], self.STRIDES, strict=True)
        self.projections = nn.ModuleList(
            _make_depthwise_projection(6 * in_channels, out_channels, stride)
            for in_channels, out_channels, stride in block_shapes
        )
        self.final_conv = _make_conv_bn_relu6(320, 1280)
        self.level_branches = nn.ModuleList()
        feature_count = 1280
        if has_aggregation:
            for level, width in enumerate(self.LEVEL_WIDTHS, start=1):
                self.level_branches.append(_make_level_branch(level, width))
            feature_count += self.LEVEL_FEATURE_COUNT
        self.classifier = nn.Linear(feature_count, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        feature_maps = self.stem(images)
        level_maps = []  # the last feature maps at each resolution
        blocks = zip(self.expansions, self.projections, self.STRIDES, strict=True)
        for expansion, projection, stride in blocks:
            expanded = expansion(feature_maps)
            projected = projection(expanded)
            has_skip_connection = feature_maps.shape[1] == projected.shape[1]
            feature_maps = feature_maps + projected if has_skip_connection else projected
            if stride > 1:
                level_maps.append(expanded)
        final_maps = self.final_conv(feature_maps)
        level_maps.append(final_maps)
        features = [branch(level_maps[index]) for index, branch in enumerate(self.level_branches)]
        features.append(final_maps.mean(dim=(2, 3)))
        return self.classifier(torch.cat(features, dim=1))


NETWORK_FACTORIES: dict[str, Callable[[], nn.Module]] = {
    "resnet18": ResNet18,
    "dcnet": _make_alexnet,
    "dinov2": Dinov2,
    "mdabn": partial(_MdaBn, has_aggregation=True),
    "mdabn-boosted": partial(_MdaBn, has_aggregation=False),
}
