"""A model with its preprocessing, written so that torch or onnxruntime alone can run it."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.devices.private_names import find
from harness.errors import InputError, describe, import_extra
from harness.state.schemas import FORMATS

ANY_LENGTH = ({0: torch.export.Dim.AUTO},)
# Without these, a recurrent layer is fixed to the example's length, and its export is refused.
ANY_LENGTH_RNN = "torch.export._patches:register_{}_while_loop_decomposition"


@dataclass
class Deployable:
    module: nn.Module
    input_name: str
    # They differ in their first dimension. The first is traced, and the others check the file.
    examples: list[Tensor]
    about: dict[str, Any]  # For model.json.

    def write_program(self, folder: Path) -> None:
        with self._exporting("torch.export"):
            program = torch.export.export(
                self.module, (self.examples[0],), dynamic_shapes=ANY_LENGTH
            )
            if self.examples[0].ndim == 1:
                _admit_a_batch_of_one(program)
            torch.export.save(program, folder / "model.pt2")
            self._check(torch.export.load(folder / "model.pt2").module())
        self._describe(folder)

    def write_onnx(self, folder: Path) -> None:
        onnxruntime = import_extra("onnxruntime", "onnx")
        import_extra("onnxscript", "onnx")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with self._exporting("torch.onnx"):
            program = torch.onnx.export(
                self.module,
                (self.examples[0],),
                input_names=[self.input_name],
                output_names=["log_probs"],
                dynamic_shapes=ANY_LENGTH,
                verbose=False,
            )
            assert program is not None
            program.save(folder / "model.onnx")
            session = onnxruntime.InferenceSession(folder / "model.onnx")
            self._check(
                lambda x: torch.from_numpy(session.run(None, {self.input_name: x.numpy()})[0])
            )
        self._describe(folder)

    @contextmanager
    def _exporting(self, exporter: str) -> Iterator[None]:
        self.module.cpu().eval().requires_grad_(False)
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                find(ANY_LENGTH_RNN.format("lstm"), nullcontext)(),
                find(ANY_LENGTH_RNN.format("gru"), nullcontext)(),
            ):
                yield
        except Exception as error:
            raise InputError(
                f"{exporter} cannot capture this model for inputs of any size ({describe(error)}). "
                "Take the weights from the checkpoint."
            ) from error

    def _check(self, exported: Callable[[Tensor], Tensor]) -> None:
        for example in self.examples[1:]:
            torch.testing.assert_close(
                exported(example), self.module(example), atol=2e-3, rtol=1e-3
            )

    def _describe(self, folder: Path) -> None:
        text = json.dumps({"format": FORMATS["export"]} | self.about, indent=2, ensure_ascii=False)
        (folder / "model.json").write_text(text + "\n", encoding="utf-8")


def _admit_a_batch_of_one(program: torch.export.ExportedProgram) -> None:
    """[1, samples] is how most libraries load mono audio. Tracing would drop this squeeze."""
    graph = program.graph
    given = graph.find_nodes(op="placeholder")[-1]
    with graph.inserting_after(given):
        squeezed = graph.call_function(torch.ops.aten.squeeze.dim, (given, 0))
    squeezed.meta = dict(given.meta)
    given.replace_all_uses_with(squeezed, lambda user: user is not squeezed)
    program.graph_module.recompile()
