"""Several corpora in one run, and several validation sets."""

from collections import Counter

import pytest

from harness import InputError
from harness.cli import main
from harness.cli.arguments import quote_paths
from harness.data.names import short_names
from harness.data.sampler import BatchSampler
from harness.data.samples import flatten
from harness.tasks.metric_names import known_mode
from tests.helpers import (
    TINY_SPEECH,
    TINY_VISION,
    class_folders,
    clip,
    own_recipe,
    table_of,
    train,
    write_manifest,
)
from tests.recipes.packing import ids, image_shard, images, png, speech, speech_shard, write_tar


def shares(samples, epochs=4):
    sampler = BatchSampler(samples, 8, 1, seed=0)
    draws = [d for s in range(epochs * sampler.steps_per_epoch) for d in flatten(sampler.layout(s))]
    counts = Counter(samples.id(draw.sample).partition(":")[0] for draw in draws)
    return {name: count / len(draws) for name, count in counts.items()}


@pytest.fixture
def corpora():
    speech_shard("big.tar", range(90))
    write_manifest("small.jsonl", [clip(f"{n}.wav", "żółć", 2) for n in range(30)])


@pytest.mark.parametrize(("options", "big"), [((), 0.75), (("data.weights=[1,3]",), 0.25)])
def test_corpora_are_drawn_in_their_shares(corpora, options, big):
    corpus = speech("[big.tar, small.jsonl]", *options)
    assert shares(corpus.train) == pytest.approx({"big": big, "small": 1 - big}, abs=0.02)
    assert {"ż", "r"} <= set(corpus.labels["characters"])
    assert f"big.tar ({big:.0%})" in corpus.description
    # Each is split as it is by itself, so adding one moves no sample into training.
    own = [f"big:{name}" for name in ids(speech("big.tar").valid)]
    assert ids(corpus.valid)[: len(own)] == own and len(corpus.valid) == 12


def test_shares_hold_beside_balanced_sampling():
    class_folders("photos", 30)
    image_shard("a.tar", range(200))
    corpus = images("[photos,a.tar]", "data.weights=[1,1]", "recipe.balance=sampling")
    assert shares(corpus.train) == pytest.approx({"photos": 0.5, "a": 0.5}, abs=0.02)
    assert corpus.labels["classes"] == ["blue", "green", "red"]
    assert "no class in common" not in corpus.description


def test_corpora_that_name_their_classes_differently_are_pointed_out():
    image_shard("a.tar", range(30))
    pairs = (((f"{n}.cls", str(n % 3)), (f"{n}.png", png(n))) for n in range(30))
    write_tar("b.tar", [member for pair in pairs for member in pair])
    assert "no class in common" in images("[a.tar,b.tar]").description


@pytest.mark.further
def test_a_mistyped_set_in_best_metric_gets_the_nearest_name(capsys):
    for name, first in ("a", 0), ("dev-clean", 30), ("dev-other", 60):
        image_shard(f"{name}.tar", range(first, first + 30))
    options = "recipe=vision", *TINY_VISION, "data.train=a.tar", "trainer.max_steps=2"
    options += "data.valid=[dev-clean.tar,dev-other.tar]", "trainer.best_metric=dev_other/loss"
    train(*options, code=2)
    assert "Resume it with one of dev-other/loss, " in capsys.readouterr().err
    assert train("resume=run", "trainer.best_metric=dev-other/loss")["status"] == "completed"


def test_each_validation_set_has_its_metrics_also_after_a_resume(corpora, capsys):
    speech_shard("dev/clean.tar", range(100, 104))
    speech_shard("dev/other.tar", range(104, 110))
    options = "data.train=[big.tar,small.jsonl]", "data.weights=[1,1]", *TINY_SPEECH
    options += "data.valid=[dev/clean.tar,dev/other.tar]", "trainer.best_metric=other/loss"
    metrics = train(*options, "trainer.max_steps=10")["metrics"]
    assert "other/wer" in capsys.readouterr().out
    assert metrics["loss"] == metrics["clean/loss"] != metrics["other/loss"]
    assert train("resume=run")["metrics"] == metrics

    assert main(["evaluate", "run", "--output", "both"]) == 0
    assert "  loss " not in capsys.readouterr().out.split("10 samples")[-1]
    rows = table_of("both/samples.csv")
    assert [row["set"] for row in rows] == ["clean"] * 4 + ["other"] * 6
    assert main(["evaluate", "run", "dev/other.tar"]) == 0
    assert (
        f" {metrics['other/loss']:.4g}  (95%" in capsys.readouterr().out.split("samples, with")[-1]
    )


def test_check_reads_every_validation_set(capsys):
    image_shard("a.tar", range(30))
    image_shard("b.tar", range(30, 36))
    image_shard("c.tar", [29, 40])
    main(["check", "recipe=vision", *TINY_VISION, "data.train=a.tar", "data.valid=[b.tar,c.tar]"])
    assert "c.tar/29: also in train" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options", [("data.weights=[1]",), ("data.weights=[1,0]",), ("data.valid=[a,a]",)]
)
def test_lists_that_do_not_fit_are_refused(options):
    with pytest.raises(InputError, match=r"data\.(weights|valid)=.* is not valid"):
        speech("[a,b]", *options)


def test_a_recipe_of_ones_own_is_not_given_a_list(capsys):
    train(*own_recipe(), "data.train=[a,b]", code=2)
    assert "reads one corpus" in capsys.readouterr().err


def test_names_are_as_short_as_tells_them_apart():
    assert short_names(["x/dev-clean", "x/dev other.jsonl"]) == ["dev-clean", "dev-other"]
    assert short_names(["x/en/dev.tsv", "x/de/dev.tsv"]) == ["en-dev", "de-dev"]
    assert short_names(["dev.csv", "dev.tsv"]) == ["dev.csv", "dev.tsv"]


def test_a_sweep_splits_only_at_its_own_commas():
    swept = quote_paths(["-m", "data.train=[é,b-{0,1}.tar],c-{0,1}.tar,it's"])[1]
    assert swept == r"data.train=['é','b-{0,1}.tar'],'c-{0,1}.tar','it\'s'"


def test_a_sets_name_does_not_turn_its_metric_around():
    names = "error_cases/accuracy", "hard-negative/wer", "recall/cat", "wer/insertions"
    assert list(map(known_mode, names)) == ["max", "min", "max", "min"]
