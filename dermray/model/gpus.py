"""Whether torch can use this machine's NVIDIA GPUs."""

import re


def why_cuda_is_unusable() -> str | None:
    """The reason, or None if torch can run on every GPU here. It takes no memory on them."""
    import torch

    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    if not torch.cuda.is_available():
        return f"torch finds no GPU with a driver for CUDA {torch.version.cuda}"
    built_for = re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))  # such as sm_75
    for number in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(number)
        if 10 * major + minor < min(map(int, built_for), default=0):
            return f"the {torch.cuda.get_device_name(number)} is too old for this build of torch"
    return None
