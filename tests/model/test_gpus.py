import pytest
import torch

from dermray.model.gpus import why_cuda_is_unusable


@pytest.mark.parametrize(
    ("capability", "fault"),
    [((7, 0), "the card is too old for this build of torch"), ((7, 5), None), ((12, 0), None)],
)
def test_a_gpu_older_than_torchs_kernels_is_unusable(monkeypatch, capability, fault):
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    for name, answer in {
        "is_available": True,
        "get_arch_list": ["sm_100", "sm_75", "sm_90a", "compute_120"],
        "device_count": 1,
        "get_device_capability": capability,
        "get_device_name": "card",
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert why_cuda_is_unusable() == fault
