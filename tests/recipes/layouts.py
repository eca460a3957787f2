"""Tiny synthetic trees, laid out as widely used public corpora are once unpacked.

Archives inside archives are unpacked too. Names and formats are real, and all content is made up.
"""

import pickle
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from PIL import Image
from scipy.io import savemat

PROSE = "This file stands in for a page of notes."
WORDS = ["red", "owl", "mud", "tin", "fog", "jam", "elk", "we'd", "sky", "cup", "hen"]
NAMES = ["blip", "crumb_tower", "wisp"]
# A sample's number fixes its split, speaker, transcript and class. Class sizes differ in a split.
SPLITS = {"train": range(12), "dev": range(12, 18), "test": range(18, 22)}
SAMPLES = [(i, split) for split, numbers in SPLITS.items() for i in numbers]
CLASSES = [int(digit) for digit in "2010012010211011202202"]
SPEAKERS = [0] * 6 + [1] * 6 + [2] * 6 + [3] * 4


class Truth(NamedTuple):
    """What a tree holds. Transcripts are without times, noise marks and escapes."""

    folder: Path
    train: list[str]
    valid: list[str] | None
    by_file: dict[Path, str]


def truth(folder, rows, valid="dev"):
    """Gather rows of a split, a label and the sample's own file or None."""
    train, held = (sorted(str(y) for s, y, _ in rows if s == name) for name in ("train", valid))
    return Truth(folder, train, held or None, {path: str(y) for _, y, path in rows if path})


def made(path):
    """Create the folder that a file goes in."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def add(path, *lines, head=None):
    """Append lines to a text file, which starts with the head if there is one."""
    first = [head] if head and not path.exists() else []
    with made(path).open("a", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in [*first, *lines])


def notes(folder, *names):
    """Write files of prose."""
    for name in names:
        add(folder / name, PROSE)


def say(i):
    """Make a transcript of two or three words that no other sample has."""
    return " ".join(WORDS[k % 11] for k in [i, i + 1 + i // 11, 3 * i + 5][: 2 + i % 2])


def tone(i, rate=16000):
    """Make one second of a tone with noise."""
    wave = 0.3 * np.sin(2 * np.pi * (200 + 40 * i) * np.arange(rate) / rate)
    return wave + np.random.default_rng(i).normal(0, 0.01, rate)


def talk(numbers, length, rate=16000):
    """Make a long recording in which the nth tone starts at 2n + 1 seconds."""
    wave = np.zeros(length * rate)
    for n, i in enumerate(numbers):
        wave[(2 * n + 1) * rate : (2 * n + 2) * rate] = tone(i, rate)
    return wave


def sound(path, wave, rate=16000, **options):
    """Write a recording in the format that its suffix or the options name."""
    soundfile.write(made(path), wave, rate, **options)
    return path


def pixels(i, size=16):
    """Make a noisy square whose strongest colour is the sample's class."""
    square = np.random.default_rng(i).integers(0, 60, (size, size, 3), dtype=np.uint8)
    square[..., CLASSES[i]] += 100 + 40 * CLASSES[i]
    return square


def picture(path, i, mode="RGB"):
    """Write a sample's image."""
    Image.fromarray(pixels(i)).convert(mode).save(made(path))
    return path


def records(fields, rows):
    """Make a MATLAB struct array."""
    return np.array(rows, dtype=[(field, object) for field in fields.split()])


def shortened(path, wave):
    """Write NIST SPHERE with Shorten compression, in blocks of 250 first differences."""

    def rice(value, width):
        return "0" * (value >> width) + f"{value % (1 << width) | 1 << width:b}"

    bits = "".join(rice(8, 2) + rice(value, 8) for value in (5, 1, 250, 0, 0, 0))
    for block in np.diff((wave * 32767).astype(int), prepend=0).reshape(-1, 250).tolist():
        bits += rice(1, 2) + rice(10, 3) + "".join(rice(max(2 * d, ~(2 * d)), 11) for d in block)
    bits += rice(4, 2)
    bits += "0" * (-len(bits) % 32)
    head = (
        f"NIST_1A\n   1024\nchannel_count -i 1\nsample_count -i {len(wave)}\nsample_rate -i 16000\n"
        "sample_n_bytes -i 2\nsample_byte_format -s2 01\nsample_sig_bits -i 16\n"
        "sample_coding -s26 pcm,embedded-shorten-v2.00\nend_head\n"
    )
    body = b"ajkg\x02" + int(bits, 2).to_bytes(len(bits) // 8, "big")
    made(path).write_bytes(head.encode().ljust(1024) + body)
    return path


def librispeech(root):
    """LibriSpeech has a transcript list in each chapter's folder."""
    top, rows = root / "LibriSpeech", []
    notes(top, "README.TXT", "LICENSE.TXT", "BOOKS.TXT", "CHAPTERS.TXT")
    for i, split in SAMPLES:
        subset = "train-clean-100" if split == "train" else f"{split}-clean"
        who, chapter, text = 31 + 70 * SPEAKERS[i], 4100 + i // 3, say(i).upper()
        folder, name = top / f"{subset}/{who}/{chapter}", f"{who}-{chapter}-{i % 3:04}"
        add(folder / f"{who}-{chapter}.trans.txt", f"{name} {text}")
        rows.append((split, text, sound(folder / f"{name}.flac", tone(i))))
        if i % 6 == 0:
            line = f"{who:<5}| F | {subset:<16} | 0.10 | Reader {who}"
            add(top / "SPEAKERS.TXT", line, head=";ID  |SEX| SUBSET           |MINUTES| NAME")
    return truth(top, rows)


def common_voice(root):
    """Common Voice has one folder of MP3 clips and overlapping tables whose quotes are literal."""
    top, rows = root / "cv-corpus-17.0-2024-03-15/en", []
    head = "client_id path sentence_id sentence sentence_domain up_votes down_votes age gender"
    head = f"{head} accents variant locale segment".replace(" ", "\t")
    for i, split in [*SAMPLES, (22, "validated"), (23, "other"), (24, "invalidated")]:
        name, text = f"common_voice_en_{5100 + i}.mp3", '"' * (i == 2) + say(i).capitalize() + "."
        line = f"{i // 6:0128x}\t{name}\t{i:064x}\t{text}\t\t2\t0\t\t\t\t\ten\t"
        for table in [split, "validated"] if split in SPLITS else [split]:
            add(top / f"{table}.tsv", line, head=head)
        add(top / "clip_durations.tsv", f"{name}\t1000", head="clip\tduration[ms]")
        rows.append((split, text, sound(top / "clips" / name, tone(i, 48000), 48000)))
    add(
        top / "reported.tsv", f"{0:064x}\tOwl.\ten\tx", head="sentence_id\tsentence\tlocale\treason"
    )
    return truth(top, rows)


def wsj(root):
    """WSJ0 has numbered discs, two compressed microphones and prompts beside its transcripts."""
    top, rows = root / "csr_1", []
    discs = {"train": (1, "si_tr_s"), "dev": (6, "si_dt_05"), "test": (14, "si_et_05")}
    notes(top, "11-13.1/readme.doc", "11-13.1/wsj0/doc/spkrinfo.txt")
    for i, split in SAMPLES:
        (disc, subset), who = discs[split], f"0{SPEAKERS[i]}z"
        folder, name = f"wsj0/{subset}/{who}", f"{who}c02{i % 6 + 1:02x}"
        path = shortened(top / f"11-{disc}.1/{folder}/{name}.wv1", tone(i))
        shortened(path.with_suffix(".wv2"), tone(i) / 2)
        scripts = top / f"11-4.1/wsj0/transcrp/dots/{subset}/{who}" if disc == 1 else path.parent
        marked = "[tap] " * (i % 5 == 0) + say(i).capitalize().replace("'", "\\'")
        add(scripts / f"{who}c0200.dot", f"{marked} ({name})")
        add(path.parent / f"{who}c0200.ptx", f"{say(i).capitalize()}. ({name})")
        if split == "train":
            index = top / "11-13.1/wsj0/doc/indices/train/tr_s_wv1.ndx"
            add(index, f"11_1_1:{folder}/{name}.wv1", head=f";; {PROSE}")
        rows.append((split, say(i).capitalize(), path))
    return truth(top, rows)


def switchboard(root):
    """Switchboard has two-channel calls and a separate download of transcripts for each side."""
    texts = root / "swb_ms98_transcriptions"
    notes(root, "swb1_LDC97S62/docs/readme.txt", "swb_ms98_transcriptions/AAREADME.text")
    add(texts / "sw-ms98-dict.text", *(f"{word} {' '.join(word)}" for word in WORDS))
    for n, call in enumerate((2101, 2102, 3104)):
        sides = {"A": range(6 * n, 6 * n + 4), "B": range(6 * n + 4, 6 * n + 6)}
        wave = np.stack([talk(numbers, 9, 8000) for numbers in sides.values()], axis=1)
        path = root / f"swb1_LDC97S62/swb1_d{1 + n // 2}/data/sw0{call}.sph"
        sound(path, wave, 8000, format="NIST", subtype="ULAW")
        for side, numbers in sides.items():
            folder, name = texts / f"{call // 100}/{call}", f"sw{call}{side}-ms98-a"
            turns = [text for i in numbers for text in ("[silence]", say(i))] + ["[noise]"]
            for t, text in enumerate(turns):
                key, words = f"{name}-{t + 1:04}", text.split()
                add(folder / f"{name}-trans.text", f"{key} {t:.6f} {t + 1:.6f} {text}")
                for k, word in enumerate(words):
                    span = f"{t + k / len(words):.6f} {t + (k + 1) / len(words):.6f}"
                    add(folder / f"{name}-word.text", f"{key} {span} {word}")
    return truth(root, [("train", say(i), None) for i in range(18)])


def timit(root):
    """TIMIT has SPHERE files named .WAV, repeated stems and three timed files for each clip."""
    top, rows = root / "timit/TIMIT", []
    notes(top, "README.DOC", "DOC/SPKRINFO.TXT", "DOC/TESTSET.DOC")
    for i, split in SAMPLES[:18]:
        who, name = SPEAKERS[i], ["SA1", "SA2", f"SI{700 + i}", f"SI{900 + i}", "SX8", "SX9"][i % 6]
        folder = top / ("TRAIN" if split == "train" else "TEST") / f"DR{1 + who % 2}/FZZQ{who}"
        words = say(i if name.startswith("SI") else i % 6).split()
        text = " ".join(words).capitalize() + "."
        add(folder / f"{name}.TXT", f"0 16000 {text}")
        for suffix, units in ("WRD", words), ("PHN", ["h#", "r", "eh", "h#"]):
            spans = (f"{4000 * k} {4000 * k + 4000} {unit}" for k, unit in enumerate(units))
            add(folder / f"{name}.{suffix}", *spans)
        if i < 6 or name.startswith("SI"):
            add(top / "DOC/PROMPTS.TXT", f"{text} ({name.lower()})", head=f"; {PROSE}")
        rows.append((split, text, sound(folder / f"{name}.WAV", tone(i), format="NIST")))
    return truth(top, rows)


def aishell(root):
    """AISHELL-1 has one transcript list for all splits, and the list lacks some clips."""
    top, rows = root / "data_aishell", []
    add(root / "resource_aishell/speaker.info", *(f"{2 + who:04} F" for who in range(4)))
    for i, split in SAMPLES:
        who = f"S{2 + SPEAKERS[i]:04}"
        name = f"BAC009{who}W{121 + i:04}"
        text = " ".join(chr(0x5C71 + WORDS.index(word)) + "水" for word in say(i).split())
        path = sound(top / f"wav/{split}/{who}/{name}.wav", tone(i))
        if i != 7:
            add(top / "transcript/aishell_transcript_v0.8.txt", f"{name} {text}")
            rows.append((split, text, path))
    return truth(top, rows)


def tedlium(root):
    """TED-LIUM 3 has whole talks with STM segments, and links to its training talks."""
    top, rows = root / "TEDLIUM_release-3", []
    add(top / "TEDLIUM.152k.dic", *(f"{word} {' '.join(word.upper())}" for word in WORDS))
    notes(top, "README")
    for first, split in SAMPLES[::6]:
        name, numbers = f"AnnTalker{'ABCD'[first // 6]}_2009", range(first, min(first + 6, 22))
        folder = top / ("data" if split == "train" else f"legacy/{split}")
        sound(folder / f"sph/{name}.sph", talk(numbers, 13), format="NIST")
        stm, tag = folder / f"stm/{name}.stm", "<NA>" if split == "train" else "<o,f0,female>"
        if split != "train":
            add(stm, f"{name} 1 inter_segment_gap 0 1 <o,,unknown> ignore_time_segment_in_scoring")
        for n, i in enumerate(numbers):
            text = say(i).replace("'", " '")
            marked = "<unk> " * (i == 4) + text
            add(stm, f"{name} 1 {name} {2 * n + 1:.2f} {2 * n + 2:.2f} {tag} {marked}")
            rows.append((split, text, None))
    for kind in "sph", "stm":
        made(top / "legacy/train" / kind).symlink_to(f"../../data/{kind}")
    return truth(top, rows)


def mls(root):
    """Multilingual LibriSpeech has a transcript list and a list of source times for each split."""
    top, rows = root / "mls_polish", []
    head = " SPEAKER | GENDER | PARTITION | MINUTES | BOOK ID | TITLE | CHAPTER"
    for i, split in SAMPLES:
        who, book, text = 610 + SPEAKERS[i], 9300 + SPEAKERS[i], say(i).replace("l", "ł")
        folder, name = top / split, f"{who}_{book}_{i % 6:06}"
        add(folder / "transcripts.txt", f"{name}\t{text}")
        add(folder / "segments.txt", f"{name}\thttp://example.org/{book}.mp3\t{i}.25\t{i + 1}.25")
        if i < 4:
            add(folder / f"limited_supervision/{'9hr' if i else '1hr/0'}/handles.txt", name)
        if i % 6 == 0:
            add(top / "metainfo.txt", f" {who} | F | {split} | 0.10 | {book} | Mud | 1", head=head)
        rows.append((split, text, sound(folder / f"audio/{who}/{book}/{name}.flac", tone(i))))
    return truth(top, rows)


def ami(root):
    """AMI has a recording for each headset, and XML files of words, segments and splits."""
    marks, rows, meetings = root / "ami_public_manual_1.6.2", [], []
    notes(marks, "00README_MANUAL.txt", "LICENCE.txt")

    def xml(name, lines):
        start = f'<nite:root nite:id="{Path(name).name}" xmlns:nite="http://nite.sourceforge.net/">'
        head = '<?xml version="1.0" encoding="ISO-8859-1" standalone="yes"?>'
        add(marks / f"{name}.xml", head, start, *lines, "</nite:root>")

    for meeting, (split, numbers) in zip(("ES2002a", "ES2011a"), SPLITS.items(), strict=False):
        seen, audio = (
            "training" if split == "train" else "development",
            f"{meeting}/audio/{meeting}",
        )
        meetings.append(f'<meeting observation="{meeting}" visibility="seen" seen_type="{seen}">')
        waves = [talk(numbers[channel::2], 13) for channel in range(2)]
        sound(root / f"amicorpus/{audio}.Mix-Headset.wav", sum(waves))
        for channel, agent in enumerate("AB"):
            sound(root / f"amicorpus/{audio}.Headset-{channel}.wav", waves[channel])
            who, words, segments = f"FEE{numbers[channel]:03}", [], []
            key = f"{meeting}.{agent}.words"
            meetings.append(
                f'<speaker channel="{channel}" nxt_agent="{agent}" global_name="{who}"/>'
            )
            for n, i in enumerate(numbers[channel::2]):
                first, t, said = len(words), 2 * n + 1, say(i).replace("'", "&#39;").split()
                for k, word in enumerate(said):
                    start, end = t + k / len(said), t + (k + 1) / len(said)
                    span = f'starttime="{start:.2f}" endtime="{end:.2f}"'
                    words.append(f'<w nite:id="{key}{len(words)}" {span}>{word}</w>')
                span = f'starttime="{t + 1}" endtime="{t + 1}"'
                words.append(f'<w nite:id="{key}{len(words)}" {span} punc="true">.</w>')
                segments += [
                    f'<segment nite:id="{meeting}.sync.{i}" channel="{channel}"'
                    f' transcriber_start="{t}" transcriber_end="{t + 1}">',
                    f'<nite:child href="{key}.xml#id({key}{first})..id({key}{len(words) - 1})"/>',
                    "</segment>",
                ]
                rows.append((split, say(i) + ".", None))
            xml(f"words/{key}", words)
            xml(f"segments/{meeting}.{agent}.segments", segments)
        meetings.append("</meeting>")
    xml("corpusResources/meetings", meetings)
    return truth(root, rows)


def fleurs(root):
    """FLEURS has headless tables of raw, normalised and spelt text; the truth is the normalised."""
    top, rows = root / "en_us", []
    for i, split in SAMPLES:
        name, text = f"{10**19 + zlib.crc32(bytes([i])) * 1000003}.wav", say(i)
        spelt = " ".join(text.replace(" ", "|") + "|")
        line = f"{300 + i}\t{name}\t{text.capitalize()}.\t{text}\t{spelt}\t16000\tFEMALE"
        add(top / f"{split}.tsv", line)
        rows.append((split, text, sound(top / "audio" / split / name, tone(i), subtype="FLOAT")))
    return truth(top, rows)


def array_truth(folder):
    """Describe a corpus that keeps its training and test samples in arrays."""
    return truth(folder, [(split, CLASSES[i], None) for i, split in SAMPLES])


def cifar(root):
    """CIFAR-10 has pickled batches of flat rows, which only a size of 32 by 32 can explain."""
    top = root / "cifar-10-batches-py"
    notes(top, "readme.html")
    batches = {f"data_batch_{k + 1}": SPLITS["train"][k::5] for k in range(5)}
    files = {"batches.meta": {"label_names": NAMES, "num_cases_per_batch": 3, "num_vis": 3072}}
    for name, numbers in {**batches, "test_batch": SPLITS["dev"]}.items():
        files[name] = {
            "batch_label": name,
            "labels": [CLASSES[i] for i in numbers],
            "data": np.stack([pixels(i, 32).transpose(2, 0, 1).ravel() for i in numbers]),
            "filenames": [f"{NAMES[CLASSES[i]]}_s_{i:06}.png" for i in numbers],
        }

    class Python2(pickle._Pickler):
        """Python 2 pickled text and bytes as one type, and NumPy's core had another name."""

        def save(self, obj, save_persistent_id=True):
            if not isinstance(obj, str | bytes):
                return super().save(obj, save_persistent_id)
            data = obj.encode() if isinstance(obj, str) else obj
            return self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

    for name, content in files.items():
        with (top / name).open("wb") as file:
            Python2(file, 2).dump(content)
        (top / name).write_bytes((top / name).read_bytes().replace(b"numpy._core", b"numpy.core"))
    return array_truth(top)


def imagenet(root):
    """ImageNet has class folders for training, and flat validation images that a devkit labels."""
    kit, rows = root / "ILSVRC2012_devkit_t12", []
    wnids, ids = ["n09900011", "n09900022", "n09900033"], [2, 3, 1]
    notes(kit, "readme.txt", "COPYING", "evaluation/eval_flat.m")
    synsets = [(ids[c], wnids[c], NAMES[c], PROSE, 0, [], 0, 5 - c) for c in (2, 0, 1)]
    synsets.append((4, "n09900001", "thing", PROSE, 3, [1, 2, 3], 1, 0))
    fields = "ILSVRC2012_ID WNID words gloss num_children children wordnet_height num_train_images"
    savemat(made(kit / "data/meta.mat"), {"synsets": records(fields, synsets)[:, None]})
    for i, split in SAMPLES[:18]:
        wnid = wnids[CLASSES[i]]
        path = root / f"train/{wnid}/{wnid}_{37 * i + 5}.JPEG"
        if split == "dev":
            path = root / f"val/ILSVRC2012_val_{i - 11:08}.JPEG"
            add(kit / "data/ILSVRC2012_validation_ground_truth.txt", ids[CLASSES[i]])
        rows.append((split, wnid, picture(path, i, {3: "L", 5: "CMYK"}.get(i, "RGB"))))
    for i in SPLITS["test"]:
        picture(root / f"test/ILSVRC2012_test_{i - 17:08}.JPEG", i)
    return truth(root, rows)


def mnist(root):
    """MNIST has four IDX files, and calls its test split t10k."""
    for name, numbers in ("train", SPLITS["train"]), ("t10k", SPLITS["dev"]):
        images = np.stack([pixels(i).max(axis=2) for i in numbers])
        labels = np.uint8([CLASSES[i] for i in numbers])
        for kind, data in ("images", images), ("labels", labels):
            head = struct.pack(f">{1 + data.ndim}i", 0x800 + data.ndim, *data.shape)
            (root / f"{name}-{kind}-idx{data.ndim}-ubyte").write_bytes(head + data.tobytes())
    return array_truth(root)


def svhn(root):
    """SVHN has MATLAB arrays of 32 by 32 with the sample last, class 10 for zero, and extras."""
    for name, numbers in zip(("train", "test", "extra"), SPLITS.values(), strict=True):
        images = np.stack([pixels(i, 32) for i in numbers], axis=-1)
        labels = np.uint8([[CLASSES[i] or 10] for i in numbers])
        savemat(root / f"{name}_32x32.mat", {"X": images, "y": labels})
    return array_truth(root)


def cub(root):
    """CUB-200-2011 has class folders, and tables joined by image number that give the split."""
    top, rows = root / "CUB_200_2011", []
    names = [f"{c + 1:03}.{name.title()}" for c, name in enumerate(NAMES)]
    notes(top, "README")
    add(top / "classes.txt", *(f"{c + 1} {name}" for c, name in enumerate(names)))
    add(root / "attributes.txt", "1 has_glow::faint")
    for n, (i, split) in enumerate(sorted(SAMPLES[:18], key=lambda s: CLASSES[s[0]]), 1):
        label = names[CLASSES[i]]
        name = f"{label}/{label[4:]}_{7 * i % 19:04}_{5200 + n}"
        add(top / "images.txt", f"{n} {name}.jpg")
        add(top / "image_class_labels.txt", f"{n} {CLASSES[i] + 1}")
        add(top / "train_test_split.txt", f"{n} {int(split == 'train')}")
        add(top / "bounding_boxes.txt", f"{n} {i % 4}.0 2.0 11.0 12.0")
        add(top / "parts/part_locs.txt", f"{n} 1 4.0 5.0 1", f"{n} 2 0.0 0.0 0")
        add(top / "attributes/image_attribute_labels.txt", f"{n} 1 {i % 2} 3 2.5")
        picture(root / f"segmentations/{name}.png", i, "L")
        rows.append((split, label, picture(top / f"images/{name}.jpg", i)))
    return truth(top, rows)


def flowers(root):
    """Oxford Flowers 102 has flat images, masks, and MATLAB vectors of labels and splits."""
    rows, sets = [], {"train": [], "dev": [], "test": []}
    notes(root, "README.txt")
    for n, (i, split) in enumerate(sorted(SAMPLES, key=lambda s: -CLASSES[s[0]]), 1):
        sets[split].insert(0, n)
        picture(root / f"segmim/segmim_{n:05}.jpg", i)
        rows.append((split, CLASSES[i] + 1, picture(root / f"jpg/image_{n:05}.jpg", i)))
    savemat(root / "imagelabels.mat", {"labels": np.uint8([label for _, label, _ in rows])})
    keys = {"trnid": "train", "valid": "dev", "tstid": "test"}
    savemat(root / "setid.mat", {key: np.uint16(sets[split]) for key, split in keys.items()})
    return truth(root, rows)


def tiny_imagenet(root):
    """Tiny ImageNet has an images folder in each class, a validation table and unlabelled tests."""
    top, rows, wnids = root / "tiny-imagenet-200", [], ["n09900033", "n09900011", "n09900022"]
    add(top / "wnids.txt", *wnids)
    add(top / "words.txt", "n09900001\tthing", *map("{}\t{}, thing".format, wnids, NAMES))
    for i, split in SAMPLES:
        wnid, box = wnids[CLASSES[i]], f"{i % 4}\t1\t12\t15"
        if split == "train":
            path = picture(
                top / f"train/{wnid}/images/{wnid}_{CLASSES[:i].count(CLASSES[i])}.JPEG", i
            )
            add(top / f"train/{wnid}/{wnid}_boxes.txt", f"{path.name}\t{box}")
        elif split == "dev":
            path = picture(top / f"val/images/val_{i - 12}.JPEG", i)
            add(top / "val/val_annotations.txt", f"{path.name}\t{wnid}\t{box}")
        else:
            picture(top / f"test/images/test_{i - 18}.JPEG", i)
            continue
        rows.append((split, wnid, path))
    return truth(top, rows)


def places(root):
    """Places365 has classes at two depths under initials, and lists that omit the top folder."""
    names, rows = ["/b/blip", "/c/crumb/indoor", "/c/crumb/outdoor"], []
    add(root / "categories_places365.txt", *(f"{name} {c}" for c, name in enumerate(names)))
    for i, split in SAMPLES[:18]:
        c, folder, table = CLASSES[i], "data_256", "train_standard"
        name = f"{names[c]}/{CLASSES[: i + 1].count(c):08}.jpg"
        if split == "dev":
            name, folder, table = f"Places365_val_{i - 11:08}.jpg", "val_256", "val"
        add(root / f"places365_{table}.txt", f"{name} {c}")
        rows.append((split, c, picture(root / folder / name.lstrip("/"), i)))
    for i in SPLITS["test"]:
        path = picture(root / f"test_256/Places365_test_{i - 17:08}.jpg", i)
        add(root / "places365_test.txt", path.name)
    return truth(root, rows)


def stl10(root):
    """STL-10 has headless column-major bytes, which only a size of 96 by 96 can explain."""
    top = root / "stl10_binary"
    add(top / "class_names.txt", *NAMES)
    add(top / "fold_indices.txt", *(f"{k} {k + 1} {k + 2} " for k in range(10)))
    for name, numbers in zip(("train", "test", "unlabeled"), SPLITS.values(), strict=True):
        (top / f"{name}_X.bin").write_bytes(b"".join(pixels(i, 96).T.tobytes() for i in numbers))
        if name != "unlabeled":
            (top / f"{name}_y.bin").write_bytes(bytes(CLASSES[i] + 1 for i in numbers))
    return array_truth(top)


def dtd(root):
    """DTD has class folders and ten folds of lists; the truth is the first fold."""
    top, rows = root / "dtd", []
    names = [f"{NAMES[c]}/{NAMES[c]}_{5 * i % 22 + 1:04}.jpg" for i, c in enumerate(CLASSES)]
    savemat(made(top / "imdb/imdb.mat"), {"images": {"name": np.array(names, dtype=object)}})
    for i, split in SAMPLES:
        label, also = NAMES[CLASSES[i]], f"{NAMES[CLASSES[i] - 1]} " * (i % 4 == 0)
        add(top / "labels/labels_joint_anno.txt", f"{names[i]} {label} {also}")
        for fold in range(10):
            table = f"labels/{split.replace('dev', 'val')}{fold + 1}.txt"
            add(top / table, names[(i + 3 * fold) % 22])
        rows.append((split, label, picture(top / "images" / names[i], i)))
    return truth(top, rows)


def named(*builders):
    """Register builders by name."""
    return {builder.__name__: builder for builder in builders}


SPEECH = named(
    librispeech, common_voice, wsj, switchboard, timit, aishell, tedlium, mls, ami, fleurs
)
IMAGES = named(cifar, imagenet, mnist, svhn, cub, flowers, tiny_imagenet, places, stl10, dtd)
