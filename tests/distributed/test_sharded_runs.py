"""What a sharded run stores, and who can read it."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from harness.cli import main
from harness.state.checkpoints import load_checkpoint, load_trained
from harness.state.files import Damaged
from harness.state.shards import _checksum
from harness.step.parallel.splitting import blocks
from harness.tracing.sites import _SHARDING
from tests.distributed import scenarios
from tests.distributed.conftest import skip_without_sharding
from tests.distributed.launching import by_rank, torchrun
from tests.helpers import ROOT, strict_json, summary_of, train
from tests.recipes.test_pretrained import wav2vec2
from tests.released.scenarios import write_input

pytestmark = pytest.mark.further


@pytest.fixture
def half(sharded):
    return Path(shutil.copytree(sharded.folder / "half", "half"))


def newest_shards(run):
    return max((run / "checkpoints").glob("step-*.shards"))


def test_each_kept_checkpoint_has_one_folder_that_torch_itself_reads(half):
    stems = [path.stem for path in (half / "checkpoints").glob("*.pt")]
    folders = [path.name.partition(".")[0] for path in (half / "checkpoints").glob("*.shards")]
    assert sorted(folders) == sorted(stems)
    dcp_to_torch_save(newest_shards(half), "whole.pt")
    whole, ours = torch.load("whole.pt", weights_only=True), load_trained(half)["weights"]
    assert torch.equal(whole["state.model.weights.0.weight"], ours["0.weight"])


def test_a_run_resumes_on_three_ranks_and_passes_over_a_flipped_bit_in_one_shard(half):
    data = bytearray((file := newest_shards(half) / "__1_0.distcp").read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert torchrun(scenarios.__file__, "fsdp", "three", ranks=3) == [0]
    results, alone = [each["resumed"] for each in by_rank()], scenarios.uneven(16)
    assert len({run["weights_sha256"] for run in results}) == 1
    assert results[0]["weights"] == pytest.approx(alone["weights"], abs=1e-5)
    assert any("__1_0.distcp is damaged" in text for text in summary_of(half)["warnings"])


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_missing_file_is_damage(half, name):
    (newest_shards(half) / name).unlink()
    with pytest.raises(Damaged, match="is damaged"):
        load_trained(half)


def test_an_index_that_would_run_code_is_refused_even_with_the_right_checksum(half):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (index := newest_shards(half) / ".metadata").write_bytes(pickle.dumps(Payload()))
    content = torch.load(path := max(half.glob("checkpoints/step-*.pt")), weights_only=True)
    content["shards"]["checksums"][".metadata"] = _checksum(index)
    torch.save(content, path)
    with pytest.raises(Damaged, match="more than plain data"):
        load_checkpoint(path)
    assert not Path("ran").exists()


def test_one_process_evaluates_exports_and_starts_from_it(sharded):
    run = str(shutil.copytree(sharded.folder / "clean", "clean"))
    for number, options in enumerate([[], ["--best"]], 1):
        assert main(["evaluate", run, *options, "--device", "cpu"]) == 0
        scored = strict_json(Path(run, f"evaluations/{number}/metrics.json").read_text())
        assert scored["metrics"] == pytest.approx(sharded("clean")["metrics"], abs=1e-5)
    assert main(["export", run]) == 0
    assert main(["predict", run, write_input("vision")[0], "--device", "cpu"]) == 0
    again = train(*scenarios.VISION, f"init_from={run}", "trainer.max_steps=1", "optim.lr=1e-9")
    assert again["metrics"]["loss"] == pytest.approx(sharded("clean")["metrics"]["loss"], rel=0.05)


def test_a_model_whose_ranks_drop_different_layers_heals_and_exports():
    skip_without_sharding()
    _, options = wav2vec2(layerdrop=0.5)
    options += ["model.gradient_checkpointing=true", "drill=nan_weight", "data.batch_size=2"]
    assert torchrun(ROOT / "train.py", *options, "trainer.shard=true", "hydra.run.dir=run") == [0]
    assert summary_of("run")["incidents"] == {"corrupt_state": 1}
    assert main(["export", "run"]) == 0


def test_a_postmortem_holds_whole_weights_and_no_optimizer(sharded):
    state = torch.load(sharded.folder / "hopeless/postmortem/state.pt", weights_only=True)
    assert set(state) == {"step", "model"}
    assert state["model"]["weights"]["0.weight"].shape == (16, 8)


def test_the_tracer_knows_where_torch_keeps_its_sharding():
    assert all(any(Path(start).parent.glob(f"{Path(start).name}*")) for start in _SHARDING)


def test_blocks_are_the_outermost_members_that_share_no_weight():
    layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(3))
    ends = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20), nn.Linear(20, 4))
    ends[1].weight = ends[0].weight
    model = nn.Sequential(ends[0], nn.Sequential(nn.ModuleDict({"layers": layers})), *ends[1:])
    assert blocks(model) == [*layers, ends[2]]
