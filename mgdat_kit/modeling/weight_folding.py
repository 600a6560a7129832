"""Batch norm folding and weight casting for inference."""

import copy

import torch

from faster_rcnn import FasterRCNN, FoldedConv


def optimize_for_inference(model: FasterRCNN, dtype: torch.dtype) -> FasterRCNN:
    """Return a frozen copy of `model`, with its weights folded and cast to `dtype` in advance."""
    model = copy.deepcopy(model).requires_grad_(False)
    for module in model.modules():
        if isinstance(module, FoldedConv):
            module.weight.data, module.scale = module.get_folded_weight(), None
            module.bias = module.bias.to(dtype)
    for weight in model.parameters():
        memory_format = torch.channels_last if weight.dim() == 4 else torch.preserve_format
        weight.data = weight.data.to(dtype, memory_format=memory_format)
    return model
