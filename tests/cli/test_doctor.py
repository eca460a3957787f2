import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import harness
from harness.cli import doctor, main
from tests.helpers import ROOT


def results(output):
    rows = [[cell.strip() for cell in line.split("|")] for line in output.splitlines()]
    return {row[2]: row[3] for row in rows[5:]}


def test_it_passes_on_the_cpu(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert f"torch {torch.__version__.partition('+')[0]}" in output
    assert {test for test, result in results(output).items() if result != "ok"} == {"cuDNN's CTC"}
    assert len(results(output)) == 9


def wrong_value(tensor):
    return tensor * 1.1


def wrong_gradient(tensor):
    return 1.1 * tensor - 0.1 * tensor.detach()


@pytest.mark.parametrize("spoil", [wrong_value, wrong_gradient, lambda tensor: tensor * torch.nan])
@pytest.mark.parametrize(
    ("kernel", "failing"), [("ctc_loss", {"native CTC"}), ("conv1d", {"fp32", "bf16", "fp16"})]
)
def test_it_fails_when_a_kernel_is_wrong(kernel, failing, spoil, monkeypatch, capsys):
    right = getattr(F, kernel)
    monkeypatch.setattr(F, kernel, lambda *args, **kwargs: spoil(right(*args, **kwargs)))
    monkeypatch.setattr(doctor, "FAULT_TESTS", {})
    assert main(["doctor", "--device", "cpu"]) == 1
    found = results(capsys.readouterr().out)
    assert {test for test, result in found.items() if result == "FAILED"} == failing


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"harness {harness.__version__}\n"


@pytest.mark.further
def test_the_gpu_check_does_not_pass_without_a_gpu():
    if torch.accelerator.is_available():
        pytest.skip("this machine has one")
    Path("wheels").mkdir()
    command = ["make", "-C", ROOT, "gpu-check", f"PYTHON={sys.executable}"]
    folders = f"WHEELS={Path('wheels').absolute()}", f"RESULTS={Path('out').absolute()}"
    assert subprocess.run([*command, *folders]).returncode
    first, second = Path("out/summary.txt").read_text().splitlines()
    assert first.startswith("doctor: ok") and second.startswith("gpu: FAILED")
    assert "| NaN sample" in Path("out/doctor.txt").read_text()
