"""Export a model with its preprocessing as a program that torch alone can load."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export._patches import (
    register_gru_while_loop_decomposition,
    register_lstm_while_loop_decomposition,
)

from harness.errors import InputError, describe


def export_program(
    module: nn.Module, examples: tuple[Tensor, Tensor], folder: Path, about: dict[str, Any]
) -> None:
    """The examples differ in their first dimension. The second one checks the saved program."""
    module = module.cpu().eval().requires_grad_(False)
    try:
        # Without the two decompositions, a recurrent layer is fixed to the example's length.
        with (
            warnings.catch_warnings(action="ignore"),
            register_lstm_while_loop_decomposition(),
            register_gru_while_loop_decomposition(),
        ):
            shapes = ({0: torch.export.Dim.AUTO},)
            program = torch.export.export(module, examples[:1], dynamic_shapes=shapes)
            torch.export.save(program, folder / "model.pt2")
            got = torch.export.load(folder / "model.pt2").module()(examples[1])
        torch.testing.assert_close(got, module(examples[1]), atol=1e-3, rtol=1e-3)
    except Exception as error:
        raise InputError(
            f"torch.export cannot capture this model for inputs of any size ({describe(error)}). "
            "Take the weights from the checkpoint."
        ) from None
    text = json.dumps({"format": 1} | about, indent=2, ensure_ascii=False)
    (folder / "model.json").write_text(text + "\n", encoding="utf-8")
