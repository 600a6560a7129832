"""A backbone with a stride-8 output, for small objects. Not in the paper."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from faster_rcnn import Backbone, initialize_layer


class Stride8Backbone(Backbone):
    """Adds a fourth feature map: f2 plus the upsampled f_img, like one level of an FPN."""

    def __init__(self, name: str, weights: Mapping[str, Tensor] | None = None) -> None:
        super().__init__(name, weights)
        _, f2_channels, f_img_channels = self.map_channels
        self.map_channels.append(f2_channels)
        self.stride = 8
        self.from_f2 = nn.Conv2d(f2_channels, f2_channels, 1)
        self.from_f_img = nn.Conv2d(f_img_channels, f2_channels, 1)
        for layer in (self.from_f2, self.from_f_img):
            initialize_layer(layer, std=layer.in_channels**-0.5)

    def forward(self, images: Tensor) -> list[Tensor]:
        f1, f2, f_img = super().forward(images)
        top_down = self.from_f_img(f_img)
        with torch.autocast(images.device.type, enabled=False):  # CUDA would upcast to float32
            top_down = F.interpolate(top_down, scale_factor=2, mode="bilinear")
        return [f1, f2, f_img, self.from_f2(f2) + top_down[..., : f2.shape[2], : f2.shape[3]]]
