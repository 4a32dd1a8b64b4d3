"""The vision transformer (Dosovitskiy et al., ICLR 2021), with timm's parameter names."""

from typing import Annotated, cast

import torch
from torch import Tensor, nn

from expt._base.constructors import records_arguments
from expt._base.limits import MOST_FACTOR, MOST_PIXELS_ACROSS
from expt._base.validation import ClassCount, FractionBelowOne, LayerCount, PositiveAmount, Range, Size
from expt.errors import ConfigError, DataError
from expt.models.bases import check_images


class _Patches(nn.Module):
    def __init__(self, in_channels: int, width: int, size: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(in_channels, width, size, stride=size)

    def forward(self, images: Tensor) -> Tensor:
        grid: Tensor = self.proj(images)
        return grid.flatten(2).transpose(1, 2)


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = nn.functional.scaled_dot_product_attention(query, key, value)
        return cast(Tensor, self.proj(mixed.transpose(1, 2).flatten(2)))


class _Mlp(nn.Sequential):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden, width)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, eps: float, dropout: float, drop_path: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps)
        self.attn = _Attention(width, heads)
        self.norm2 = nn.LayerNorm(width, eps)
        self.mlp = _Mlp(width, hidden)
        self.dropout, self.drop_path = nn.Dropout(dropout), nn.Dropout(drop_path)

    def _thinned(self, branch: Tensor) -> Tensor:
        if self.training and self.drop_path.p:
            branch = branch * self.drop_path(torch.ones_like(branch[:, :1, :1]))
        return cast(Tensor, self.dropout(branch))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self._thinned(self.attn(self.norm1(tokens)))
        return tokens + self._thinned(self.mlp(self.norm2(tokens)))


@records_arguments
class ViT(nn.Module):
    """The vision transformer, a classifier of images, with timm's parameter names (Dosovitskiy et al., 2021).

    Args:
        num_classes: How many scores it gives. In a config, the data supplies it unless you do.
        in_channels: The channels of an image. In a config, the data supplies it unless you do.
        image_size: The size in pixels that the position embeddings are learned for. They are resized for other images.
        patch_size: The edge of a patch, in pixels.
        width: The channels of each token.
        depth: The number of blocks.
        heads: The number of heads of attention.
        mlp_ratio: How many times wider than `width` each block's hidden layer is.
        norm_eps: The epsilon of the layer norms.
        dropout: The share of each branch's output that is dropped in training.
        drop_path: The chance that a sample skips a branch of the last block. It rises from 0 at the first block.

    Raises:
        ConfigError: `width` is no multiple of `heads`, or `image_size` no multiple of `patch_size`.
    """

    def __init__(
        self,
        num_classes: ClassCount,
        in_channels: Size = 3,
        image_size: Annotated[int, Range(at_least=1, limit=MOST_PIXELS_ACROSS)] = 224,
        patch_size: Annotated[int, Range(at_least=1, limit=MOST_PIXELS_ACROSS)] = 16,
        width: Size = 768,
        depth: LayerCount = 12,
        heads: Size = 12,
        mlp_ratio: Annotated[float, Range(above=0, limit=MOST_FACTOR)] = 4.0,
        norm_eps: PositiveAmount = 1e-6,
        dropout: FractionBelowOne = 0.0,
        drop_path: FractionBelowOne = 0.0,
    ) -> None:
        super().__init__()
        if width % heads:
            raise ConfigError(f"width ({width}) must be a multiple of heads ({heads}).")
        if image_size % patch_size:
            raise ConfigError(f"image_size ({image_size}) must be a multiple of patch_size ({patch_size}).")
        self.in_channels, self.patch_size, self.side = in_channels, patch_size, image_size // patch_size
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + self.side**2, width))
        self.patch_embed = _Patches(in_channels, width, patch_size)
        hidden, rates = max(1, int(width * mlp_ratio)), [drop_path * i / max(1, depth - 1) for i in range(depth)]
        self.blocks = nn.Sequential(*(_Block(width, heads, hidden, norm_eps, dropout, rate) for rate in rates))
        self.norm = nn.LayerNorm(width, norm_eps)
        self.head = nn.Linear(width, num_classes)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def no_weight_decay(self) -> set[str]:
        return {"cls_token", "pos_embed"}

    def _positions(self, rows: int, columns: int) -> Tensor:
        if rows == columns == self.side:
            return self.pos_embed
        grid = self.pos_embed[:, 1:].transpose(1, 2).unflatten(2, (self.side, self.side))
        grid = nn.functional.interpolate(grid, (rows, columns), mode="bicubic")
        return torch.cat([self.pos_embed[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        """Score each image.

        Args:
            x: Images, as (images, in_channels, height, width).

        Returns:
            Logits of shape (images, num_classes).

        Raises:
            DataError: The input does not have that shape, or its sides are no multiples of `patch_size`.
        """
        check_images(x, self.in_channels)
        height, width = x.shape[2:]
        if height % self.patch_size or width % self.patch_size:
            raise DataError(
                f"Images of {height} x {width} pixels do not divide into patches of {self.patch_size}. "
                "Change model.patch_size, or the size of the images."
            )
        tokens = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), self.patch_embed(x)], dim=1)
        tokens = self.blocks(tokens + self._positions(height // self.patch_size, width // self.patch_size))
        return cast(Tensor, self.head(self.norm(tokens[:, 0])))
