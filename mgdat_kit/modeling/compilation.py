"""Compilation of ResNet blocks, discriminators and box matching with torch.compile."""

import torch
from torch import nn

from faster_rcnn import Backbone, Matcher
from mgdat import Discriminator
from mgdat_kit.utils.logging import logger

MIN_STEPS_TO_COMPILE = 20_000  # Compilation takes a minute, which a shorter run does not recover.


def should_compile(mode: str, device: torch.device, total_steps: int) -> bool:
    """Resolve --compile `mode`: "on", "off", or "auto", which compiles long runs on a GPU."""
    is_cuda = device.type == "cuda"
    requested = mode == "on" or (mode == "auto" and is_cuda and total_steps >= MIN_STEPS_TO_COMPILE)
    return requested and (not is_cuda or has_triton())


def has_triton() -> bool:
    """Return whether torch.compile works on the current GPU. If not, log the cause."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds Triton's launcher with the system's C compiler
        if torch.cuda.get_device_capability() < (7, 0):
            raise RuntimeError("the GPU's compute capability is below 7.0")
    except Exception as error:  # Each missing dependency raises a different type.
        cause = str(error).partition("\n")[0]
        logger.info(f"Training without torch.compile, which needs Triton and a C compiler: {cause}")
        return False
    return True


def compile_modules(model: nn.Module) -> None:
    """Compile the repeated submodules of `model` in place. The whole model would take too long."""
    from torchvision.models.resnet import BasicBlock, Bottleneck

    # Each shape of ResNet block is one cache entry. Past the limit, new shapes run uncompiled.
    torch._dynamo.config.cache_size_limit = 64
    is_cuda = next(model.parameters()).is_cuda
    for module in model.modules():
        if isinstance(module, BasicBlock | Bottleneck | Discriminator):
            module.compile(dynamic=False)
        elif isinstance(module, Backbone):
            module.stem.compile(dynamic=False)
        elif isinstance(module, Matcher) and is_cuda:  # On a CPU, G varies: see trim_padding.
            module.compile(dynamic=False)
