"""Tiny random models of the classes that people fine-tune, from local folders."""

import json
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import timm
import torch
import transformers
from PIL import Image

from harness.cli import main
from harness.cli.hydra_app import config_of
from harness.config import OptimConfig
from harness.numerics.optimizers import BACKBONE_LR_FACTORS, make_optimizer
from tests.helpers import built, class_folders, clip, log_of, train, write_manifest

TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", "B", "Z", "A"]


def wav2vec2(kind="Wav2Vec2", layers=2, **options):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(TOKENS),
        hidden_size=16,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8, 8, 8),
        conv_stride=(8, 8, 5),
        conv_kernel=(10, 8, 5),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        **options,
    )
    model = getattr(transformers, f"{kind}ForCTC")(config)
    model.save_pretrained("hub")
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=bool(options)).save_pretrained(
        "hub"
    )
    Path("hub/vocab.json").write_text(json.dumps({t: i for i, t in enumerate(TOKENS)}))
    rows = [clip(f"{n}.wav", ["a b", "é"][n % 2], [0.1, 1.5][n > 3]) for n in range(12)]
    write_manifest("m.jsonl", rows)
    data = "data.train=m.jsonl", "data.valid=m.jsonl", "data.batch_size=4"
    return model, ["model=wav2vec2", "model.name=hub", *data, "trainer.max_steps=8"]


def final_weights(step):
    return torch.load(f"run/checkpoints/step-{step:08d}.pt")["state"]["model"]["weights"]


def test_a_new_alphabet_keeps_the_rows_that_the_model_knows():
    model, options = wav2vec2()
    _, task = built(*options)
    assert task.outputs() == ["", " ", "a", "b", "é"]
    assert torch.equal(task.model.net.lm_head.weight[:4], model.lm_head.weight[[0, 4, 7, 5]])


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("kind", "config"), [("Wav2Vec2", {}), ("Hubert", {"feat_extract_norm": "layer"})]
)
def test_wav2vec2_heals_with_frozen_layers_and_exports_for_transformers(kind, config):
    model, options = wav2vec2(kind, **config)
    run = train(*options, "drill=nan_weight", "model.gradient_checkpointing=true")
    assert run["weights_sha256"] == train(*options, folder="clean")["weights_sha256"]
    weights = final_weights(8)
    moved = {k for k, w in model.state_dict().items() if not torch.equal(w, weights[f"net.{k}"])}
    assert any("encoder" in name for name in moved)
    assert not any("feature_extractor" in name for name in moved)

    assert main(["export", "run"]) == main(["predict", "run", "5.wav", "--log-probs", "out"]) == 0
    processor = transformers.AutoProcessor.from_pretrained("run/export")
    inputs = processor(soundfile.read("5.wav")[0], sampling_rate=16000, return_tensors="pt")
    logits = transformers.AutoModelForCTC.from_pretrained("run/export")(**inputs).logits[0]
    ours = torch.from_numpy(np.load("out/0000-5.npy"))
    torch.testing.assert_close(logits.log_softmax(-1), ours, atol=1e-4, rtol=0)
    assert processor.decode([2, 0, 2, 1, 4]) == "aa é"


@pytest.mark.further
def test_wav2vec2_trains_with_spawned_workers(monkeypatch, caplog):
    _, options = wav2vec2()
    alone = train(*options, folder="alone")
    monkeypatch.setattr(torch.multiprocessing, "Process", get_context("spawn").Process)
    run = train(*options, "data.workers=1")
    assert (run["status"], run["weights_sha256"]) == ("completed", alone["weights_sha256"])
    assert "without workers" not in caplog.text


def test_a_checkpoint_without_the_mask_embedding_gets_a_sound_one(monkeypatch):
    _, options = wav2vec2(mask_time_prob=0.0)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.set_deterministic_debug_mode("warn")  # Uninitialised memory is then NaN.
    try:
        _, task = built(*options, "+model.mask_time_prob=0.1")
    finally:
        torch.set_deterministic_debug_mode("default")
    assert task.model.net.wav2vec2.masked_spec_embed.isfinite().all()


def test_a_distilled_model_trains_both_heads():
    options = [o for o in timm_options()[1] if not o.startswith("model.name")]
    options += [
        "model.name=deit_tiny_distilled_patch16_224",
        "+model.img_size=32",
        "+model.depth=1",
    ]
    run = train(*options, "++model.pretrained=false", "optim.freeze=[backbone]")
    first, last = final_weights(0), final_weights(6)
    moved = {name.split(".")[1] for name in first if not torch.equal(first[name], last[name])}
    assert (run["status"], moved) == ("completed", {"head", "head_dist"})


def timm_options():
    model = timm.create_model("test_resnet", num_classes=5)
    model.pretrained_cfg |= {"input_size": (3, 24, 24), "mean": (0.1, 0.2, 0.3), "crop_pct": 0.75}
    timm.models.save_for_hf(model, "hub", safe_serialization=True)
    class_folders("photos")
    data = "data.train=photos", "data.valid=photos", "data.batch_size=8"
    return model, ["recipe=vision", "model=timm", "model.name=hub", *data, "trainer.max_steps=6"]


@pytest.mark.parametrize(("fit", "mode"), [("crop", "center"), ("squash", "squash")])
def test_timm_uses_the_models_own_preprocessing(fit, mode):
    _, options = timm_options()
    pattern = np.add.outer(np.arange(64), 2 * np.arange(96)).astype(np.uint8)
    Image.fromarray(pattern).convert("RGB").save("photos/blue/0.JPG", "png")
    corpus, task = built(*options, f"recipe.images.fit={fit}")
    own = timm.data.resolve_model_data_config(task.model.net) | {"crop_mode": mode}
    theirs = timm.data.create_transform(**own)
    wanted = theirs(Image.open("photos/blue/0.JPG"))
    torch.testing.assert_close(corpus.valid.load(0, False)[0], wanted, atol=0.03, rtol=0)


def test_a_frozen_backbone_keeps_its_weights_and_its_statistics():
    model, options = timm_options()
    train(*options, "optim.freeze=[backbone]")
    weights = final_weights(6)
    moved = {k for k, w in model.state_dict().items() if not torch.equal(w, weights[f"net.{k}"])}
    assert moved == {"fc.weight", "fc.bias"}


def test_timm_heals_with_mixup_and_exports_for_timm():
    _, options = timm_options()
    options += ["recipe.mixup=0.4", "model.gradient_checkpointing=true", "recipe.images.flip=false"]
    train(*options, "drill=nan_sample", "recipe.images.size=32")
    assert len(log_of("run", "quarantine")) == 1
    assert main(["export", "run"]) == 0
    exported = timm.create_model("local-dir:run/export", pretrained=True)
    assert exported.pretrained_cfg["label_names"] == ["blue", "red"]
    assert tuple(exported.pretrained_cfg["input_size"]) == (3, 32, 32)
    assert torch.equal(exported.fc.weight, final_weights(6)["net.fc.weight"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=resnet19", "Cannot load model.name"),
        ("optim.freeze=[stem]", "no layer is named"),
    ],
)
def test_a_wrong_name_gets_one_line(override, message, capsys):
    train(*timm_options()[1], override, code=2)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "kind", "depths"),
    [
        ("test_resnet", "with BatchNorm", {"conv1": 4, "bn1": 4, "layer1": 3, "layer4": 0}),
        (
            "test_vit",
            "without",
            {"pos_embed": 6, "patch_embed": 6, "blocks.0": 5, "blocks.5": 0, "norm": 0},
        ),
    ],
)
def test_the_lr_falls_from_the_head_down_block_by_block(name, kind, depths):
    model = timm.create_model(name, num_classes=3, **{"stem_type": ""} if "resnet" in name else {})
    config = OptimConfig(lr=1.0, backbone_lr_factor=None, layer_decay=0.5)
    rates = {p: g["lr"] for g in make_optimizer(config, model, 3).param_groups for p in g["params"]}
    assert {rates[p] for p in model.get_classifier().parameters()} == {1}
    for prefix, depth in depths.items():
        found = {rates[p] for n, p in model.named_parameters() if n.startswith(prefix)}
        assert found == {BACKBONE_LR_FACTORS[kind] * 0.5**depth}


def test_a_new_head_sends_no_noise_into_the_backbone():
    corpus, task = built(*timm_options()[1])
    batch = corpus.train.collate([corpus.train.load(index, True) for index in (0, 1, 19)])
    task.loss(batch).mean().backward()
    moved = {name for name, param in task.model.net.named_parameters() if param.grad.any()}
    assert moved == {"fc.weight", "fc.bias"}


@pytest.mark.further
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_the_size_is_the_models_own_unless_the_images_are_tiny(name):
    options = *timm_options()[1], f"model.name={name}", "model.pretrained=false"
    run = train(*options)  # The images have up to 19 pixels.
    assert (run["status"], main(["export", "run"])) == ("completed", 0)
    exported = timm.create_model("local-dir:run/export", pretrained=True)
    assert tuple(exported.pretrained_cfg["input_size"]) == (3, 96, 96)
    assert exported(torch.zeros(1, 3, 96, 96)).shape == (1, 2)
    Image.new("RGB", (80, 60)).save("photos/blue/0.JPG")
    assert built(*options)[1].input_spec.size == 160


def test_a_size_that_the_model_cannot_take_is_refused(capsys):
    other = "model.name=levit_128s", "model.pretrained=false", "recipe.images.size=64"
    train(*timm_options()[1], *other, code=2)
    assert "224, the only one that this model takes" in capsys.readouterr().err


def test_the_vit_preset_is_timms_with_another_model():
    ours, timms = (config_of(["recipe=vision", f"model={name}"]) for name in ("vit", "timm"))
    assert (ours.optim, ours.recipe, ours.schedule) == (timms.optim, timms.recipe, timms.schedule)
    assert timm.is_model(ours.model["name"])


def test_the_brief_preset_trains_the_upper_half_of_wav2vec2():
    wav2vec2(layers=12)
    options = "model=wav2vec2", "model.name=hub", "experiment=brief_wav2vec2", "data.train=m.jsonl"
    assert train(*options, "trainer.max_steps=3")["status"] == "completed"
    first, last = final_weights(0), final_weights(3)
    moved = {".".join(k.split(".")[1:5]) for k in first if not torch.equal(first[k], last[k])}
    assert moved == {
        "lm_head.weight",
        "lm_head.bias",
        *(f"wav2vec2.encoder.layers.{n}" for n in range(6, 12)),
    }


@pytest.mark.further
@pytest.mark.parametrize("kind", ["wav2vec2", "timm"])
def test_a_pretrained_model_exports_to_onnx(kind):
    if kind == "timm":
        train(*(options := timm_options()[1]))
        samples = built(*options)[0].valid
        file, value = str(samples.file(12)), samples.pixels(12)[None].astype(np.float32) / 255
    else:
        train(*wav2vec2(feat_extract_norm="layer")[1])
        file, value = "5.wav", soundfile.read("5.wav", dtype="float32")[0]
    assert (
        main(["export", "run", "--onnx"])
        == main(["predict", "run", file, "--log-probs", "out"])
        == 0
    )
    session = onnxruntime.InferenceSession("run/export-onnx/model.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: value})
    np.testing.assert_allclose(found.squeeze(), np.load(next(Path("out").glob("*.npy"))), atol=1e-3)


def scores(*arguments):
    assert main(["evaluate", *arguments]) == 0
    return json.loads(Path("runs/evaluations/1/metrics.json").read_text())["metrics"]


def test_a_hub_recogniser_answers_as_its_library_does_and_so_does_our_export():
    model, options = wav2vec2()
    inputs = transformers.Wav2Vec2FeatureExtractor()(
        soundfile.read("5.wav")[0], sampling_rate=16000, return_tensors="pt"
    )
    assert main(["predict", "hub", "5.wav", "--log-probs", "out"]) == 0
    outputs = json.loads(Path("out/index.json").read_text())["outputs"]
    assert outputs == ["", "<s>", "</s>", "<unk>", " ", "b", "z", "a"]
    theirs = model.eval()(**inputs).logits[0].log_softmax(-1)
    torch.testing.assert_close(
        torch.from_numpy(np.load("out/0000-5.npy")), theirs, atol=1e-4, rtol=0
    )

    summary = train(*options)
    assert summary["gain"]["loss"] == summary["start"]["loss"] - summary["metrics"]["loss"]
    assert main(["export", "run"]) == 0
    assert scores("run/export", "m.jsonl", "--against", "hub") == pytest.approx(summary["metrics"])


def test_a_timm_model_keeps_its_head_and_our_export_scores_as_its_run():
    model, options = timm_options()
    assert main(["predict", "hub", "photos/red/2.JPG", "--log-probs", "out"]) == 0
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    theirs = model.eval()(transform(Image.open("photos/red/2.JPG"))[None])[0].log_softmax(0)
    torch.testing.assert_close(
        torch.from_numpy(np.load("out/0000-2.npy")), theirs, atol=0.01, rtol=0
    )

    summary = train(*options, "recipe.images.size=32")
    assert summary["start"]["accuracy"] == 0.5
    assert main(["export", "run"]) == 0
    assert scores("run/export", "photos") == pytest.approx(summary["metrics"], rel=1e-4)


def test_a_name_is_looked_up_on_the_hub_only_if_it_is_no_path(monkeypatch, capsys):
    def download(name, file):
        asked.append(name)
        Path(file).write_text('{"architectures": ["BertModel"]}')
        return file

    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    Path("runs").mkdir()
    assert main(["predict", "runs/typo", "a.wav"]) == main(["predict", "owner/bert", "a.wav"]) == 2
    assert asked == ["owner/bert"]
    assert "No recipe can run owner/bert" in capsys.readouterr().err
