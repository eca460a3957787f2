"""torch's private names: that they are still there, and that a run does not depend on them."""

import ast
import json
import pkgutil
import subprocess
import sys

import pytest
import torch

from harness.devices.private_names import foreach
from harness.loops.function_io import CUDA_GRAPHS
from harness.state.found import search
from tests.helpers import ROOT, TINY_VISION

DISPENSABLE = [
    "torch.export._patches:register_lstm_while_loop_decomposition",
    "torch.export._patches:register_gru_while_loop_decomposition",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch.overrides:_get_current_function_mode",
    "torch._dynamo.utils:counters",
    "torch._C:_current_autograd_node",
    "torch.autograd:_get_sequence_nr",
    "torch:_use_cudnn_ctc_loss",
    *(f"torch:_foreach_{name}" for name in ("norm", "mul_", "sub_", "lerp_", "copy_")),
    *(f"torch:_foreach_{name}" for name in ("div_", "addcmul_", "addcdiv_", "sqrt", "lerp")),
]
WITHOUT_THEM = """
import json, pkgutil, sys, torch._dynamo, torchvision
for name in json.loads(sys.argv[1]):
    module, _, attribute = name.partition(":")
    delattr(pkgutil.resolve_name(module), attribute)
sys.modules["torch.export._patches"] = None
from harness.cli import main
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize(
    "name",
    [
        *DISPENSABLE,
        "torch:_foreach_add_",  # torch's own AdamW cannot do without it.
        "torch.nn.modules.module:_global_forward_hooks_with_kwargs",
        f"{CUDA_GRAPHS}:cudagraphify",
        *("torch._dynamo.utils:guard_failures", "torch._dynamo.config:recompile_limit"),
    ],
)
def test_this_torch_has_it(name):
    assert pkgutil.resolve_name(name) is not None


def test_no_module_imports_one_when_it_is_loaded():
    for path in [*(ROOT / "harness").rglob("*.py"), *(ROOT / "recipes").rglob("*.py")]:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (f"{getattr(node, 'module', '')}.{each.name}" for each in node.names)
                assert not [n for n in names if n.lstrip(".").startswith("torch") and "._" in n]


def test_a_run_trains_and_heals_without_them():
    run = "recipe=vision", *TINY_VISION, "drill=nan_sample", "trainer.average_decay=0.5"
    run += "optimizer=adamw", "trainer.max_steps=12", "trainer.device=cpu", "hydra.run.dir=run"
    command = [sys.executable, "-c", WITHOUT_THEM, json.dumps(DISPENSABLE), "train", *run]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Healed" in done.stdout + done.stderr
    assert "leaked" not in done.stderr  # Triton says so at the exit, if objects stay frozen.


@pytest.mark.parametrize("operation", ["norm", "mul_", "sub_", "lerp_", "copy_"])
def test_a_loop_stands_in_for_a_fused_operation(operation, monkeypatch):
    def result():
        own, others = ([torch.arange(3.0) + shift, torch.ones(2, 2)] for shift in (0, 5))
        arguments = {"norm": (), "mul_": (2.0,), "lerp_": (others, 0.25)}.get(operation, (others,))
        returned = foreach(operation, own, *arguments)
        return own if operation.endswith("_") else list(returned)

    fused = result()
    monkeypatch.delattr(torch, f"_foreach_{operation}")
    torch.testing.assert_close(result(), fused)


def test_torch_keeps_hooks_where_the_search_for_state_looks():
    layer = torch.nn.Linear(1, 1)
    layer.weight.register_hook(print), layer.weight.register_post_accumulate_grad_hook(print)
    layer.register_forward_hook(print), layer.register_forward_pre_hook(print)
    layer.register_full_backward_hook(print), layer.register_full_backward_pre_hook(print)
    held = [getattr(layer.weight, name) for name in search.TENSOR_HOOKS]
    held += [vars(layer)[name] for name in search.RUNNING_HOOKS]
    assert [list(hooks.values()) for hooks in held] == [[print]] * 6
