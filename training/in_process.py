"""Runs a job in this process, with the threads and memory settings that a Ray worker gets."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dermray.model.runtimes import usable_cores
from dermray.training.fit import fit
from dermray.training.job import Job, Outcome, Report

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_WHILE_TRAINING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc cannot be asked for its settings. These are the ones that it works its way up to.
_AFTERWARDS = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}


def fit_in_process(job: Job, device: str, report: Report) -> Outcome:
    with _keeping_freed_memory(), _on_usable_cores():
        outcome = fit(job, torch.device(device), report)
    assert outcome
    return outcome


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """glibc would hand each step's activations back to the kernel, and fault them in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _WHILE_TRAINING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _AFTERWARDS.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


@contextmanager
def _on_usable_cores() -> Iterator[None]:
    """torch counts the machine's physical cores, whatever share of them this process may use."""
    before = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(usable_cores())
    try:
        yield
    finally:
        torch.set_num_threads(before)
