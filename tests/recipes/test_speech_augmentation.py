import errno
import random
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from harness.recipes.ctc_speech import audio
from harness.recipes.ctc_speech.features import AugmentConfig, FeatureConfig, LogMel, augment
from harness.recipes.ctc_speech.noise import Surroundings
from harness.recipes.ctc_speech.samples import VIEWS

from tests.helpers import TINY_SPEECH, built, clip, log_of, train, write_manifest
from tests.recipes.speaking import RATE, sentences

((_, SPOKEN, _),) = sentences(1, seed=0)
WAVEFORM = torch.from_numpy(SPOKEN).float()
LOG_MEL = LogMel(FeatureConfig(RATE, 40, 25, 10, "speech"))


def only(**settings):
    return AugmentConfig(0, 0, 0, 0, 0, 0, **{"silence_s": 0, "by_length": False} | settings)


def surrounded(**settings):
    return Surroundings(only(share=1, **settings)).applied(lambda: WAVEFORM, RATE)


def write(name, waveform, rate=RATE):
    Path(name).parent.mkdir(exist_ok=True)
    soundfile.write(name, waveform, rate, subtype="FLOAT")


def test_silence_at_the_ends_leaves_the_speechs_features_as_they_are():
    padded = LOG_MEL(F.pad(WAVEFORM, (RATE // 2, RATE // 2)))
    torch.testing.assert_close(padded[52:-52], LOG_MEL(WAVEFORM)[2:-2], atol=0.01, rtol=0)
    assert not LOG_MEL(torch.zeros(RATE)).any()


def test_retrimming_changes_the_silence_and_keeps_all_the_speech():
    features, lengths = LOG_MEL(WAVEFORM), set()
    speech = features[22:-22].numpy().tobytes()
    for seed in range(40):
        random.seed(seed)
        (changed,) = augment(features, only(silence_s=0.4), 10, 1)
        assert speech in changed.numpy().tobytes()
        lengths.add(len(changed) - len(features))
    assert -40 <= min(lengths) < 0 < max(lengths) <= 80


@pytest.mark.parametrize(("seconds", "rate"), [(0.1, 8000), (30, 44100)])
def test_noise_of_any_length_and_rate_is_added_at_the_ratio(seconds, rate):
    write("noise/a.wav", np.random.default_rng(0).normal(0, 0.01, int(seconds * rate)), rate)
    noisy = surrounded(noise="noise", snr_db=[10, 10])
    assert WAVEFORM.square().sum() / (noisy - WAVEFORM).square().sum() == pytest.approx(10, 1e-3)


def test_a_room_adds_its_echo_and_no_delay():
    response = np.zeros(2000)
    response[[300, 1100]] = 0.8, 0.6
    write("rooms/a.wav", response)
    echoing = surrounded(reverb="rooms")
    expected = 0.8 * WAVEFORM + 0.6 * F.pad(WAVEFORM, (800, -800))
    torch.testing.assert_close(echoing, expected, atol=1e-5, rtol=0)


@pytest.mark.further
def test_a_bad_noise_file_convicts_no_sample_and_the_run_resumes_from_elsewhere(
    monkeypatch, capsys
):
    write_manifest("m.jsonl", [clip(f"{n}.wav") for n in range(8)])
    write("noise (1)/good.wav", SPOKEN)
    write("noise (1)/silent.wav", np.zeros(99))
    write("noise (1)/nan.wav", np.full(99, np.nan))
    Path("noise (1)/empty.wav").touch()
    options = *TINY_SPEECH, "data.train=m.jsonl", "schedule=constant", "schedule.warmup_steps=0"
    folders = "recipe.augment.noise=noise (1)", "recipe.augment.reverb=noise (1)"
    whole = train(*options, *folders, "trainer.max_steps=8", folder="whole")
    assert (whole["status"], log_of("whole", "quarantine")) == ("completed", [])
    assert "nan.wav is passed over" in "".join(capsys.readouterr())
    plain = train(*options, "trainer.max_steps=8", folder="plain")
    train(*options, *folders, "trainer.max_steps=4")
    monkeypatch.chdir("whole")
    resumed = train("resume=../run", "trainer.max_steps=8", folder="../run")
    assert resumed["weights_sha256"] == whole["weights_sha256"] != plain["weights_sha256"]


def test_an_outage_of_the_noises_storage_is_raised_for_healing_to_wait_out(monkeypatch):
    def down(clip):
        raise OSError(errno.ESTALE, "Stale file handle")

    write("noise/a.wav", SPOKEN)
    surroundings = Surroundings(only(noise="noise", share=1))
    monkeypatch.setattr(audio, "read_header", down)
    with pytest.raises(OSError, match="Stale"):
        surroundings.applied(lambda: WAVEFORM, RATE)


def test_a_folder_without_audio_is_refused(capsys):
    train(*TINY_SPEECH, "recipe.augment.reverb=nowhere", code=2)
    assert "nowhere is not a folder" in capsys.readouterr().err
    Path("nowhere").mkdir()
    train(*TINY_SPEECH, "recipe.augment.reverb=nowhere", code=2)
    assert "nowhere holds no audio" in capsys.readouterr().err


def test_an_automatic_split_names_its_speakers():
    write_manifest("m.jsonl", [clip(f"{n}.wav", speaker=f"voice{n % 10}") for n in range(20)])
    corpus, _ = built(*TINY_SPEECH, "data.train=m.jsonl", "data.valid_share=0.2")
    first, second = sorted({row.speaker for row in corpus.valid.rows})
    assert f"Held out for validation: 2 speakers ({first}, {second})." in corpus.description
    given, _ = built(*TINY_SPEECH, "data.train=m.jsonl", "data.valid=m.jsonl")
    assert "Held out" not in given.description


def test_two_views_differ_in_their_masks_alone_and_their_loss_is_each_clips_own():
    corpus, task = built(*TINY_SPEECH, "model.dropout=0")
    items = [corpus.train.load(index, True) for index in range(3)]
    first, second = (torch.cat([item[key] for item in items]) for key in VIEWS)
    assert (first != second).any()
    assert ((first == second) | (first == 0) | (second == 0)).all()

    task.model.eval()
    losses = task.loss(corpus.train.collate(items))
    for item, loss in zip(items, losses, strict=True):
        alone = [corpus.train.collate([{**item, "features": item[key]}]) for key in VIEWS]
        p, q = (task.predict(batch, 1)[0]["log_probs"] for batch in alone)
        plain = sum(task.score(batch, 1)[0]["loss"] for batch in alone) / 2
        divergence = ((p.exp() - q.exp()) * (p - q)).sum() / 2 / len(item["labels"])
        assert loss.item() == pytest.approx(plain + 0.2 * divergence.item(), 1e-5)


def test_clips_of_one_length_are_stretched_alike_within_an_epoch():
    write_manifest("m.jsonl", [clip(f"{n}.wav", seconds=2) for n in range(4)])
    samples = built(*TINY_SPEECH, "data.train=m.jsonl", "recipe.augment.silence_s=0")[0].train
    lengths = [{len(samples.load_in_epoch(i, e)["features"]) for i in range(3)} for e in range(9)]
    assert set(map(len, lengths)) == {1}
    assert len(set.union(*lengths)) > 5
