"""A GPU that cannot be used, with a small script in the place of nvidia-smi."""

import os
import warnings
from pathlib import Path

import pytest
import torch

import harness
from harness.devices import choice, nvidia
from harness.errors import is_dead_device
from harness.step.symptoms import is_out_of_memory
from tests.helpers import fit


@pytest.fixture
def machine(monkeypatch):
    def with_gpu(row, built_for="13.0", seen=False):
        Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{row}'\n")
        Path("nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: seen)
        monkeypatch.setattr(choice, "_probe", probe)
        monkeypatch.setattr(choice, "_explained", set())

    def probe(name, real=choice._probe):
        if name.startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution")
        return real(name)

    return with_gpu


@pytest.mark.parametrize(
    ("row", "built_for", "seen", "why", "cure"),
    [
        ("Tesla V100-SXM2, 580.65.06, 7.0", "13.0", True, "no kernels", "Install torch's.*cu126"),
        ("NVIDIA A100, 535.183.01, 8.0", "13.0", False, "driver, 535", "Install torch's.*cu126"),
        ("NVIDIA A100, 470.57.02, 8.0", "12.6", False, "driver, 470", "Install driver 525.*cu126"),
        ("NVIDIA RTX 5090, 575.51, 12.0", "12.6", True, "no kernels", "Install driver 580.*cu130"),
        ("NVIDIA RTX 4090, 590.44, 8.9", None, False, "CPU alone", "Install torch's.*cu130"),
        ("Tesla K80, 470.57.02, 3.7", "13.0", False, "driver", "no current build"),
        ("NVIDIA H100, 580.65.06, 9.0", "13.0", True, "H100", "no kernel image"),
        ("NVIDIA RTX 5090, 580.65.06, 12.0", "12.8", True, "5090", "no kernel image"),
    ],
)
def test_it_says_why_and_what_to_install(row, built_for, seen, why, cure, machine, caplog):
    machine(row, built_for, seen)
    with pytest.raises(harness.InputError, match=f"{why}.*{cure}") as refusal:
        choice.choose_device("cuda")
    assert choice.choose_device("auto") == choice.choose_device("auto") == torch.device("cpu")
    assert caplog.messages == [f"{refusal.value} Running on the CPU."]


def test_torchs_own_reason_is_passed_on(machine, monkeypatch):
    def is_available():
        warnings.warn("CUDA initialization: CUDA unknown error. Setting it to zero.", stacklevel=1)
        return False

    machine("NVIDIA H100, 580.65.06, 9.0")
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    assert choice.gpu_obstacle().endswith(": CUDA initialization: CUDA unknown error.")


def test_a_hidden_gpu_is_no_news(machine, monkeypatch, caplog):
    machine("Tesla K80, 470.57.02, 3.7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert fit(device="auto", max_steps=1).status == "completed"
    assert "GPU" not in caplog.text


def test_the_builds_are_those_that_torch_lists():
    listed = getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", None) or pytest.skip("no such list")
    for version, (low, high) in nvidia.BUILDS.items():
        kernels = listed[version]  # Newer versions list them by platform.
        kernels = kernels["x86_64"] if isinstance(kernels, dict) else kernels
        assert (min(kernels), max(kernels) // 10) == (10 * low, int(high))


@pytest.mark.parametrize(
    ("text", "is_fatal"),
    [
        ("device-side assert triggered", True),
        ("an illegal memory access was encountered", True),
        ("an illegal instruction was encountered", True),
        ("misaligned address", True),
        ("uncorrectable ECC error encountered", True),
        ("uncorrectable NVLink error detected during the execution", True),
        ("the launch timed out and was terminated", True),
        ("unspecified launch failure", True),
        ("out of memory", False),
        ("invalid configuration argument", False),
    ],
)
def test_the_errors_that_end_a_context(text, is_fatal):
    assert is_dead_device(torch.AcceleratorError(f"CUDA error: {text}")) == is_fatal


def test_with_more_processes_than_gpus_no_rank_takes_one(monkeypatch, caplog):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choice.choose_device("auto").type == "cpu"
    assert "2 processes need a GPU each, and this machine has 1" in caplog.text
    with pytest.raises(harness.InputError, match="Start fewer"):
        choice.choose_device("cuda")


@pytest.mark.parametrize(
    "text",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_a_library_that_finds_no_memory_counts_as_out_of_memory(text):
    assert is_out_of_memory(RuntimeError(text))
