"""Tar shards and Parquet give the samples of the loose files, and keep every promise."""

import json
import pickle
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from harness.recipes.shards import entries, parts, tar
from harness.recipes.shards.finding import find_shards

from harness import InputError
from harness.cli import main
from harness.config import DataConfig
from tests.helpers import (
    ROOT,
    TINY_SPEECH,
    TINY_VISION,
    built,
    log_of,
    table_of,
    train,
    write_manifest,
)
from tests.recipes.packing import (
    CLASSES,
    TEXTS,
    flac,
    heard,
    ids,
    image_parquet,
    image_shard,
    images,
    noise,
    png,
    seen,
    speech,
    speech_shard,
    whole,
    write,
    write_parquet,
    write_tar,
)

VISION = "recipe=vision", *TINY_VISION, "trainer.max_epochs=2"
WRITERS = {"tar": image_shard, "parquet": image_parquet}


@pytest.fixture(params=WRITERS)
def kind(request):
    return request.param


def shards(kind, count=3, size=10, name="set/part-{:03}"):
    for number in range(count):
        WRITERS[kind](f"{name.format(number)}.{kind}", range(number * size, (number + 1) * size))


def loose(numbers):
    for n in numbers:
        write(f"loose/{n}.png", png(n))
    write_manifest(
        "loose/all.jsonl", [{"path": f"{n}.png", "label": CLASSES[n % 3]} for n in numbers]
    )
    return seen(whole(images, "loose/all.jsonl"))


def said(numbers):
    return [(TEXTS[n % 4], noise(n, 1 + n % 3).tobytes()) for n in numbers]


@pytest.mark.one_in(10)
@pytest.mark.parametrize(
    "path", ["set", "set/*.{}", "set/part-{{000..002}}.{}", "set/part-00{{0,1,2}}.{}", "s*/**/*.{}"]
)
def test_a_folder_a_glob_and_a_brace_pattern_give_the_loose_images(kind, path):
    shards(kind)
    samples = whole(images, path.format(kind))
    assert seen(samples) == loose(range(30))
    assert (
        samples.id(12) == {"tar": "part-001.tar/12", "parquet": "part-001.parquet/2:12.png"}[kind]
    )


@pytest.mark.further
@pytest.mark.parametrize("name", ["{}-0", "data/{}/0", "en_{}00"])
def test_splits_are_found_by_name(kind, name):
    for split, numbers in (
        ("train", range(9)),
        ("test", range(9, 12)),
        ("validation", range(12, 18)),
    ):
        WRITERS[kind](f"set/{name.format(split)}.{kind}", numbers)
    write("set/cover.png", png(0))
    corpus = images("set")
    assert (seen(corpus.train), seen(corpus.valid)) == (loose(range(9)), loose(range(12, 18)))


def test_shards_of_one_name_in_several_folders_get_ids_of_their_own():
    shards("tar", 2, 3, "set/{}/part")
    assert ids(whole(images, "set"))[2:4] == ["0/part.tar/2", "1/part.tar/3"]


def test_class_folders_beside_a_stray_tar_stay_class_folders():
    for n in range(6):
        write(f"set/{CLASSES[n % 3]}/{n}.gif", png(n))
    image_shard("set/backup.tar", range(20))
    assert len(whole(images, "set")) == 6


def test_fields_come_from_json_and_a_segments_times_are_not_applied_again():
    members = []
    for n in range(4):
        about = {"sentence": TEXTS[n], "speaker_id": n // 2, "start": 100.5, "end": 103}
        members += [(f"./a/{n}.audio.FLAC", flac(n, 1 + n % 3)), (f"./a/._{n}.flac", "junk")]
        members += [(f"./a/{n}.json", json.dumps(about))]
    write_tar("a.tar", sorted(members, key=lambda member: member[0][-4:]))
    samples = whole(speech, "a.tar")
    assert heard(samples) == said(range(4))
    assert [clip.speaker for clip in samples.rows] == ["0", "0", "1", "1"]


def test_a_shards_text_is_read_by_its_mark_or_the_named_encoding_and_never_guessed():
    texts = "привет".encode("utf-16"), "мир".encode("cp1251")
    pairs = (((f"{n}.flac", flac(n)), (f"{n}.txt", text)) for n, text in enumerate(texts))
    write_tar("a.tar", [member for pair in pairs for member in pair])
    options = "data.train=a.tar", "data.valid=a.tar"
    marked, unnamed = built(*options)[0].train.rows
    assert marked.text == "привет" and "data.encoding=" in unnamed.problem
    named = built(*options, "data.encoding=cp1251")[0].train.rows
    assert [clip.text for clip in named] == ["привет", "мир"]


def test_speech_in_parquet_also_without_embedded_files():
    for n in range(6):
        write(f"clips/{n}.flac", flac(n, 1 + n % 3))
    files = [
        {"bytes": flac(n, 1 + n % 3) if n < 4 else None, "path": f"clips/{n}.flac"}
        for n in range(6)
    ]
    columns = {"begin_time": [50.0] * 6, "vector": [[0.5]] * 6}
    write_parquet("a.parquet", columns | {"audio": files, "text": [TEXTS[n % 4] for n in range(6)]})
    assert heard(whole(speech, "a.parquet")) == said(range(6))


@pytest.mark.parametrize("wrap", [lambda f: [f], lambda f: {"_type": "List", "feature": f}])
def test_lists_of_class_numbers_in_parquet(wrap):
    features = {"labels": wrap({"_type": "ClassLabel", "names": CLASSES})}
    write_parquet("a.parquet", {"jpg": [png(0), png(1)], "labels": [[0, 2], []]}, features)
    samples = whole(images, "a.parquet", recipe="vision_multilabel")
    assert [samples.label(0), samples.label(1)] == ["red; blue", ""]


def nemo_set():
    rows = []
    for shard in range(2):
        numbers = range(3 * shard, 3 * shard + 3)
        write_tar(f"set/audio_{shard}.tar", [(f"_d_{n}.flac", flac(n, 1 + n % 3)) for n in numbers])
        rows += [
            {"audio_filepath": f"_d_{n}.flac", "text": TEXTS[n % 4], "shard_id": shard}
            | {"duration": 1 + n % 3}
            for n in numbers
        ]
    rows.append(rows[-1] | {"audio_filepath": "_d_5-sub1.flac", "offset": 1, "duration": 2})
    rows[-1]["shard_id"] = 1.0
    write_manifest("set/tarred_audio_manifest.json", rows)
    return [*said(range(6)), (TEXTS[1], noise(5, 3)[16000:].tobytes())]


def test_a_nemo_set_by_its_folder_its_manifest_or_its_pattern():
    expected = nemo_set()
    for path in "set", "set/tarred_audio_manifest.json", "set/audio__OP_0..1_CL_.tar":
        assert heard(whole(speech, path)) == expected
    assert heard(whole(speech, "set/audio_0.tar")) == expected[:3]


def test_a_nemo_set_that_was_made_with_another_codec():
    expected, manifest = nemo_set(), Path("set/tarred_audio_manifest.json")
    manifest.write_text(manifest.read_text().replace(".flac", ".wav"))
    assert heard(whole(speech, "set")) == expected


def test_a_nemo_set_names_the_clips_that_a_torn_shard_has_lost():
    nemo_set()
    write("set/audio_0.tar", Path("set/audio_0.tar").read_bytes()[:40000])
    samples = whole(speech, "set")
    assert [samples.id(i) for i in samples.broken_rows] == [
        f"audio_0.tar/_d_{n}.flac" for n in (1, 2)
    ]
    assert "cut off at byte 40,000" in samples.broken_rows[2]
    assert samples.torn_shards(samples.broken_rows).endswith("1 damaged shard: audio_0.tar.")


def test_a_nemo_set_names_the_clips_of_a_missing_shard():
    nemo_set()
    Path("set/audio_1.tar").unlink()
    assert not whole(speech, "set/audio_*.tar").broken_rows
    assert whole(speech, "set").broken_rows[3].endswith("line 4: its shard is missing")


def usable(samples):
    broken = samples.screen()
    return [samples.label(i) + samples.id(i) for i in range(len(samples)) if i not in broken]


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_tar_that_is_cut_anywhere_keeps_the_samples_before_the_cut(form):
    members = [m for n in range(4) for m in ((f"{n}.cls", CLASSES[n % 3]), (f"{n}.png", png(n)))]
    write_tar("whole.tar", members, format=form)
    image_shard("set/a.tar", range(10, 13))
    with tarfile.open("whole.tar") as archive:
        ends = [info.offset_data + info.size for info in archive][1::2]
    for size in range(0, ends[-1] + 400, 389):
        write("set/b.tar", Path("whole.tar").read_bytes()[:size])
        rows = entries.read_entries(find_shards(Path("set"), ())[0], (), (".png",), DataConfig())
        good = [row.id for row in rows if not row.problem and row.id.startswith("b")]
        assert good == [f"b.tar/{n}" for n in range(4) if ends[n] <= size], size
        assert tar.contents(Path("set/b.tar"), DataConfig()).damage


@pytest.mark.further
@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
def test_damage_inside_a_tar_costs_only_the_samples_that_it_hits(filler, capsys):
    image_shard("set/a.tar", range(60))
    before = usable(whole(images, "set"))
    content = bytearray(Path("set/a.tar").read_bytes())
    content[10 * 4096 : 16 * 4096] = filler * 6 * 4096  # Each sample takes 4,096 bytes.
    write("set/a.tar", content)
    assert usable(whole(images, "set")) == before[:10] + before[16:]
    assert main(["check", "recipe=vision", *TINY_VISION, "data.train=set", "data.valid=set"]) == 1
    assert "a.tar: the shard is damaged or cut off at byte 40,960" in capsys.readouterr().out


def test_a_run_names_a_torn_shard_and_trains_on_the_rest(kind, capsys):
    shards(kind, 4)
    torn = Path(f"set/part-001.{kind}")
    write(torn, torn.read_bytes()[: torn.stat().st_size // 2])
    image_shard("valid.tar", range(50, 56))
    summary = train(*VISION, "data.train=set", "data.valid=valid.tar")
    listed = log_of("run", "quarantine")
    assert summary["status"] == "completed"
    assert listed and all(row["id"].startswith(torn.name) for row in listed)
    assert "damaged or cut off" in listed[-1]["reason"]
    assert f"Samples are lost in 1 damaged shard: {torn.name}." in capsys.readouterr().out


def test_a_compressed_shard_in_a_folder_is_not_passed_over():
    shards("tar")
    write("set/part-000.tar.gz", "x")
    assert len(whole(images, "set")) == 30
    write("set/part-003.tgz", "x")
    with pytest.raises(InputError, match=r"part-003\.tgz cannot be read in parts"):
        images("set")


@pytest.mark.further
def test_a_folder_that_lacks_one_of_its_numbered_shards_is_refused():
    for n in 0, 2:
        image_parquet(f"set/train-0000{n}-of-00003-a{n}f.parquet", range(9 * n, 9 * n + 9))
    with pytest.raises(InputError, match=r"Only 2 of the 3 shards .*set/train-\* are there"):
        images("set")
    assert len(whole(images, "set/train-*")) == 18
    image_parquet("set/train-00001-of-00003-a1f.parquet", range(9, 18))
    assert len(whole(images, "set")) == 27


@pytest.mark.further
def test_a_test_split_without_labels_is_passed_over(caplog):
    image_parquet("set/train-0.parquet", range(30))
    columns = {"img": [{"bytes": png(40), "path": "40.png"}], "label": [-1]}
    features = {"label": {"_type": "ClassLabel", "names": CLASSES}}
    write_parquet("set/test-0.parquet", columns, features)
    assert ids(images("set").valid) == ids(images("set/train-*").valid)
    assert "test-0.parquet gives no labels" in caplog.text
    with pytest.raises(InputError, match="nothing under label"):
        images("set", "data.valid=set/test-0.parquet")


def test_a_pattern_that_the_shell_has_expanded_gets_a_warning(capsys):
    shards("tar")
    main(["check", *VISION, *(f"data.train=set/part-00{n}.tar" for n in range(3))])
    assert capsys.readouterr().err.count("Only the last data.train counts") == 1


def test_a_bad_sample_is_named_by_shard_and_key_and_can_be_excluded():
    pairs = [
        ((f"{n}.cls", CLASSES[n % 3]), (f"{n}.png", png(n) if n != 7 else "x")) for n in range(30)
    ]
    write_tar("a.tar", [member for pair in pairs for member in pair])
    image_shard("valid.tar", range(50, 56))
    options = *VISION, "data.train=a.tar", "data.valid=valid.tar"
    first = train(*options)
    assert [row["id"] for row in log_of("run", "quarantine")] == ["a.tar/7"]
    again = train(*options, "data.exclude=run/quarantine.jsonl", folder="again")
    assert (again["incidents"], again["weights_sha256"]) == ({}, first["weights_sha256"])


def test_evaluate_reads_shards():
    speech_shard("a.tar", range(12))
    speech_shard("test-0.tar", range(20, 23))
    train(*TINY_SPEECH, "data.train=a.tar", "trainer.max_steps=2")
    assert main(["evaluate", "run", "test-{0..0}.tar", "--output", "out"]) == 0
    assert [row["id"] for row in table_of("out/samples.csv")] == [
        f"test-0.tar/{n}" for n in (20, 21, 22)
    ]


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("set/part-{000..003}.tar", "part-003.tar does not exist"),
        ("set/none-*.tar", "does not exist"),
        ("set/part-{0..99999999}.tar", "names over 1,000,000 shards"),
        ("mixed", "either .tar or .parquet"),
        ("zipped/*.tar.gz", "Decompress"),
        ("folders.tar", "Unpack it"),
        ("masks.tar", "has png and mask.png. Choose one with data.columns.path"),
        ("bare.parquet", "None of the first 1 files in bare.parquet exists"),
        ("list.parquet", "no column with the files' bytes"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_reason(path, message):
    shards("tar")
    for each in WRITERS:
        shards(each, 1, name="mixed/{}")
    write("zipped/0.tar.gz", "x")
    write_tar("folders.tar", [(f"{CLASSES[n]}/{n}.png", png(n)) for n in range(3)])
    write_tar("masks.tar", [("0.png", png(0)), ("0.mask.png", png(1)), ("0.cls", "1")])
    files = [{"bytes": None, "path": "a.png"}, {"bytes": png(0), "path": None}]
    write_parquet("bare.parquet", {"image": files, "label": [0, 1]}, row_group_size=1)
    write_parquet("list.parquet", {"path": ["a.png"], "label": [1]})
    with pytest.raises(InputError, match=message):
        images(path)


def test_parquet_without_pyarrow_names_the_extra(monkeypatch):
    shards("parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"healing-harness\[parquet\]"):
        images("set")


class TestTheIndex:
    @pytest.fixture(autouse=True)
    def scans(self, monkeypatch):
        """The shards whose headers are read."""
        self.scanned, scan = [], tar._scan
        monkeypatch.setattr(tar, "_scan", lambda f, *a: self.scanned.append(f.name) or scan(f, *a))
        shards("tar")

    def read(self, *options):
        return images("set", "data.cache_dir=cache", *options)

    def test_it_is_built_once_and_then_no_row_is_read_to_start(self, monkeypatch):
        first = self.read()
        digests, broken = first.train.digests(), first.train.screen()
        monkeypatch.setattr(type(first.train.rows), "chunks", lambda self: map(int, "x"))
        again = self.read("data.batch_size=3")
        assert (again.train.digests(), again.train.screen()) == (digests, broken)
        assert (seen(again.valid), len(self.scanned)) == (seen(first.valid), 3)

    @pytest.mark.further
    def test_a_changed_shard_alone_is_read_again(self):
        self.read()
        image_shard("set/part-001.tar", range(40, 45))
        assert seen(self.read("data.valid=set").train)[10:15] == loose(range(40, 45))
        assert self.scanned[3:] == ["set/part-001.tar"]

    @pytest.mark.one_in(4)
    @pytest.mark.parametrize(
        "damage", [lambda b: b[: len(b) // 2], lambda b: b.replace(b"red", b"rod")]
    )
    def test_damage_to_it_changes_nothing(self, damage):
        before = self.read().train
        expected = seen(before), before.digests()
        for file in Path("cache/index-2").iterdir():
            content = damage(file.read_bytes())
            file.unlink()
            write(file, content)
        after = self.read().train
        assert (seen(after), after.digests()) == expected

    @pytest.mark.parametrize("option", ["data.cache_gb=0", "data.cache_dir=set/part-000.tar/x"])
    def test_it_can_be_done_without(self, option):
        assert seen(images("set", option).train) == seen(self.read().train)

    def test_ids_stay_when_the_corpus_moves_and_reach_a_spawned_worker(self):
        before = self.read().train
        expected = ids(before), seen(before)
        shutil.move("set", "moved")
        after = pickle.loads(pickle.dumps(images("moved").train))
        assert (ids(after), seen(after)) == expected

    @pytest.mark.further
    def test_a_large_table_is_kept_too_until_it_or_a_setting_changes(self, monkeypatch):
        monkeypatch.setattr(entries, "INDEXED_FROM_BYTES", 0)
        write("a.flac", flac(0))
        rows = [{"path": "a.flac", "text": text} for text in ("one", "Two")]
        write_manifest("a.jsonl", rows)
        assert whole(speech, "a.jsonl").rows.index and whole(speech, "a.jsonl").label(1) == "two"
        assert whole(speech, "a.jsonl", "recipe.text.lowercase=false").label(1) == "Two"
        write_manifest("a.jsonl", [rows[0], rows[1] | {"text": "Six"}])
        assert whole(speech, "a.jsonl").label(1) == "six"


def test_an_epoch_reads_each_row_group_once(monkeypatch):
    shards("parquet", 10, 40)
    image_shard("valid.tar", range(6))
    monkeypatch.setattr(parts, "WINDOW_BYTES", 1)  # So the fewest blocks are held.
    read, loaded = parts._row_group, []
    monkeypatch.setattr(parts, "_row_group", lambda *a: loaded.append(a) or read(*a))
    options = "data.train=set", "data.valid=valid.tar", "data.batch_size=8", "trainer.max_steps=50"
    train("recipe=vision", *TINY_VISION, *options)
    assert len(set(loaded)) == 100
    assert len(loaded) < 100 + 100 + 20 + 32  # With the test of mirrors, the probes and suspects.


@pytest.mark.further
@pytest.mark.parametrize(("kind", "workers"), [("tar", 0), ("tar", 2), ("parquet", 2)])
def test_a_run_that_is_killed_or_rolls_back_ends_with_the_unbroken_runs_weights(kind, workers):
    shards(kind, 4, 30)
    options = "recipe=vision", *TINY_VISION, "data.train=set", "data.batch_size=8"
    options += "trainer.max_steps=60", "trainer.checkpoint_every_steps=7"
    unbroken = train(*options, "data.workers=0", folder="unbroken")["weights_sha256"]
    options += (f"data.workers={workers}",)
    healed = train(*options, "drill=nan_weight", folder="healed")
    assert (healed["incidents"], healed["weights_sha256"]) == ({"corrupt_state": 1}, unbroken)

    killing = "callback=tests.recipes.packing.kill_at_step_30"
    command = [sys.executable, ROOT / "train.py", *options, killing, "trainer.device=cpu"]
    assert subprocess.run([*command, "hydra.run.dir=run"]).returncode == -signal.SIGKILL
    assert train("resume=run", "callback=null")["weights_sha256"] == unbroken
