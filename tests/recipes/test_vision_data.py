import gzip
import os
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
from harness.recipes.vision.decoding import as_displayed
from PIL import Image

from harness import BadSample, InputError
from harness.cli import main
from tests.helpers import TINY_VISION, built, class_folders, train

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), np.uint8)


def read(*options, recipe="vision"):
    return built(f"recipe={recipe}", *options)[0]


def labels_of(samples):
    return [samples.label(i) for i in range(len(samples))]


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "shown"),
    [
        ("I;16", 32896, "png", (128, 128, 128)),
        ("I;16B", 32896, "tif", (128, 128, 128)),
        ("I", 32896, "tif", (128, 128, 128)),
        ("I", 128, "tif", (128, 128, 128)),
        ("F", 0.5, "tif", (128, 128, 128)),
        ("1", 1, "bmp", (255, 255, 255)),
        ("RGBA", (9, 9, 9, 0), "png", (255, 255, 255)),
        ("LA", (40, 255), "png", (40, 40, 40)),
        ("CMYK", (255, 0, 0, 0), "tif", (0, 255, 255)),
        ("P", (200, 10, 10), "gif", (200, 10, 10)),
        ("LAB", (255, 128, 128), "tif", (255, 255, 255)),
    ],
)
def test_any_colour_mode_is_read_as_a_viewer_shows_it(mode, value, suffix, shown):
    Image.new(mode, (2, 2), value).save(f"a.{suffix}")
    assert as_displayed(Image.open(f"a.{suffix}")).getpixel((0, 0)) == pytest.approx(shown, abs=2)


def test_exif_rotation_reaches_the_tensor():
    class_folders("photos", 2)
    image, exif = Image.new("RGB", (600, 600)), Image.Exif()
    image.paste("white", (0, 0, 300, 600))
    exif[0x0112] = 6  # The left edge is to be shown at the top.
    image.save("photos/blue/0.JPG", exif=exif)
    for _ in ("decoded", "from the cache"):
        tensor, _ = read("data.train=photos", "data.valid=photos").train.load(0, False)
        assert tensor[:, :14].min() > 1.9
        assert tensor[:, 18:].max() < -1.9


def test_an_image_beyond_the_limit_is_refused_by_its_header():
    class_folders("photos", 2)
    Image.new("1", (20000, 13000)).save("photos/blue/0.JPG", "png")
    with pytest.raises(BadSample, match="20000 x 13000"):
        read("data.train=photos", "data.valid=photos").train.load(0, False)


def test_validation_uses_the_class_list_of_training():
    class_folders("a")
    class_folders("b")
    Path("b/blue").rename("b/.blue")
    corpus = read("data.train=a", "data.valid=b")
    assert corpus.labels["classes"][corpus.valid.load(0, False)[1]] == "red"
    Path("b/.blue").rename("b/Blue")
    with pytest.raises(InputError, match="training lacks: Blue"):
        read("data.train=a", "data.valid=b")


def test_split_folders_are_never_taken_for_classes():
    class_folders("v/Training")
    class_folders("v/validation")
    assert read("data.train=v").labels["classes"] == ["blue", "red"]
    Path("v/Training").rename("v/seg_train")
    corpus = read("data.train=v")
    assert (corpus.labels["classes"], corpus.valid.id(0)) == (
        ["blue", "red"],
        "validation/blue/0.JPG",
    )


def test_labels_that_could_be_read_in_two_ways_are_not_guessed():
    class_folders("p", 1)
    data = "data.train=p/t.csv", "data.valid=p/t.csv"
    for cells, message in ((["haze road", "road"], "label_separator"), (["0;1;0"] * 2, "0 and 1")):
        Path("p/t.csv").write_text("path,tags\nred/0.JPG,{}\nblue/0.JPG,{}".format(*cells))
        with pytest.raises(InputError, match=message):
            read(*data, recipe="vision_multilabel")
    Path("p/t.csv").write_text("path,tags\nred/0.JPG,haze road\nblue/0.JPG,road")
    corpus = read(*data, "data.label_separator= ", recipe="vision_multilabel")
    assert corpus.labels["classes"] == ["haze", "road"]


def test_unusable_validation_images_count_as_errors():
    class_folders("a")
    class_folders("b")
    Path("b/green").mkdir()
    Path("b/red/0.JPG").rename("b/green/0.JPG")
    Path("b/red/1.JPG").write_text("gone")
    run = train(
        "recipe=vision", *TINY_VISION, "data.train=a", "data.valid=b", "trainer.max_steps=60"
    )
    assert run["metrics"]["accuracy"] == 18 / 20
    assert "green/0.JPG (no training image has its label" in run["warnings"][-1]


def test_a_single_label_table_keeps_its_labels_as_text_and_its_patients_together():
    class_folders("photos")
    rows = [
        f"{c}\\{n}.JPG;{k};{n // 2}" for c, k in (("red", "007"), ("blue", "NA")) for n in range(10)
    ]
    Path("photos/t.csv").write_text("\n".join(["Image;Class;Patient", *rows]))
    corpus = read("data.train=photos/t.csv", "data.valid_share=0.2")
    assert sorted(labels_of(corpus.valid)) == ["007", "007", "NA", "NA"]
    assert len({row.group for row in corpus.valid.rows}) == 1


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    "table",
    [
        'path,labels\nred/0.JPG,"day, big dog"\nblue\\0.JPG,night\n',
        "path,labels\nred/0.JPG,\"['day', 'big dog']\"\nblue/0.JPG,['night']\n",
        "File;ID;night;big dog;day\nred/0.JPG;7;0;1,0;TRUE\nblue/0.JPG;8;1;;0\n",
        '{"image": "red/0.JPG", "tags": ["day", "big dog"]}\n'
        '{"image": "blue/0.JPG", "tags": "night"}',
    ],
)
def test_every_layout_of_a_multilabel_table(table):
    class_folders("photos", 1)
    Path("photos/t.csv").write_text(table)
    data = "data.train=photos/t.csv", "data.valid=photos/t.csv"
    corpus = read(*data, "recipe.exclusive=[night,day]", recipe="vision_multilabel")
    assert corpus.labels["classes"] == ["night", "day", "big dog"]
    assert [corpus.train.load(i, False)[1].tolist() for i in (0, 1)] == [[0, 1, 1], [1, 0, 0]]
    corpus = read(*data, "recipe.exclusive=[big dog,day]", recipe="vision_multilabel")
    assert "needs exactly one of" in corpus.train.screen()[0]


@pytest.mark.parametrize(("prefix", "suffix"), [("", ".gz"), ("", ""), ("emnist-digits-", ".gz")])
def test_mnist_files(prefix, suffix):
    Path("m/raw").mkdir(parents=True)
    for split, rows in (("train", slice(3)), ("t10k", slice(3, 4))):
        images = PIXELS[rows, 0].transpose(0, 2, 1) if prefix else PIXELS[rows, 0]
        for kind, array in (("images-idx3", images), ("labels-idx1", np.uint8([7, 2, 7, 2])[rows])):
            raw = (
                struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
            )
            path = Path(f"m/raw/{prefix}{split}-{kind}-ubyte{suffix}")
            path.write_bytes(gzip.compress(raw) if suffix else raw)
    corpus = read("data.train=m")
    assert (labels_of(corpus.train), labels_of(corpus.valid)) == (["7", "2", "7"], ["2"])
    assert (corpus.valid.pixels(0) == PIXELS[3, 0]).all()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="is damaged"):
        read("data.train=m")


@pytest.mark.one_in(2)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", ["10-py", "10-bin", "100-py", "100-bin"])
def test_cifar_files(form, packed):
    folder, hundred = Path(f"data/cifar-{form}"), form.startswith("100")
    folder.mkdir(parents=True)
    fine, names = (
        "fine_" * hundred,
        ("train", "test") if hundred else ("data_batch_1", "test_batch"),
    )
    for name, rows in zip(names, (slice(3), slice(3, 4)), strict=True):
        data, labels = PIXELS[rows].reshape(-1, 3072), [1, 0, 1, 0][rows]
        if form.endswith("py"):
            (folder / name).write_bytes(pickle.dumps({"data": data, f"{fine}labels": labels}, 2))
        else:
            header = np.uint8([[9] * hundred + [label] for label in labels])
            (folder / f"{name}.bin").write_bytes(np.hstack([header, data]).tobytes())
    if form.endswith("py"):
        meta = pickle.dumps({f"{fine}label_names": ["cat", "ship"]}, 2)
        (folder / ("meta" if hundred else "batches.meta")).write_bytes(meta)
    else:
        (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text(
            "cat\nship\n"
        )
    with tarfile.open("c.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    corpus = read("data.train=c.tar.gz" if packed else "data.train=data")
    assert (labels_of(corpus.train), labels_of(corpus.valid)) == (["ship", "cat", "ship"], ["cat"])
    assert (corpus.valid.pixels(0) == PIXELS[3]).all()


def test_a_cifar_pickle_runs_no_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    Path("data_batch_1").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match="not only arrays"):
        read("data.train=.")
    assert not Path("sprung").exists()


@pytest.mark.further
def test_check_finds_broken_flat_and_shared_images(capsys):
    class_folders("a", 3)
    class_folders("other", 1)
    Path("a/red/1.JPG").write_bytes(Path("a/red/1.JPG").read_bytes()[:-30])
    Image.new("RGB", (9, 9)).save("a/red/2.JPG")
    Path("other/blue/0.JPG").write_bytes(Path("a/blue/1.JPG").read_bytes())
    assert main(["check", "recipe=vision", "data.train=a", "data.valid=other"]) == 1
    out = capsys.readouterr().out
    assert "unusable  train: red/1.JPG: OSError" in out
    assert "train: red/2.JPG: the image is one flat colour" in out
    assert "valid: blue/0.JPG: also in train, as blue/1.JPG" in out
    assert "Read 8 samples: 1 unusable, 2 remarks." in out
