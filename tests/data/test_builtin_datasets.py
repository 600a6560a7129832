"""The built-in datasets: layouts, splits and downloads from a local server."""

import functools
import hashlib
import http.server
import json
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

import data
from helpers import make_voc_xml, write_files
from mgdat_kit.data.builtin_datasets import BUILTIN_DATASETS, Archive, resolve_data_root
from mgdat_kit.data.download import download_dataset
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import InputError


def write_nwpu(root, image_count=25):
    directory = root / "NWPU VHR-10 dataset"
    for name in ("ground truth", "positive image set", "negative image set"):
        (directory / name).mkdir(parents=True)
    for number in range(1, image_count + 1):
        label_path = directory / f"ground truth/{number:03}.txt"
        label_path.write_bytes(b"( 7,30),(13,36),1 \r\n\r\n(1,2),(3,4),10")
        Image.new("RGB", (80, 64)).save(directory / f"positive image set/{number:03}.jpg")
        Image.new("RGB", (8, 8)).save(directory / f"negative image set/{number:03}.jpg")
    return directory


def patch_builtin_dataset(monkeypatch, name, **fields):
    monkeypatch.setitem(BUILTIN_DATASETS, name, BUILTIN_DATASETS[name]._replace(**fields))


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """The URL of a local HTTP server for the files in `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def nwpu_md5(tmp_path):
    """Write 25 images as nwpu.zip in `tmp_path`, and return its MD5."""
    write_nwpu(tmp_path / "contents")
    shutil.make_archive(tmp_path / "nwpu", "zip", tmp_path / "contents")
    return hashlib.md5((tmp_path / "nwpu.zip").read_bytes()).hexdigest()


def test_reads_nwpu_labels(tmp_path):
    write_nwpu(tmp_path, image_count=1)
    [sample] = data.load("nwpu", tmp_path).samples
    assert (sample.classes, sample.size) == (["airplane", "vehicle"], (80, 64))
    assert sample.boxes.tolist() == [[7, 30, 13, 36], [1, 2, 3, 4]]


def test_splits_have_paper_proportions_and_ignore_missing_images(tmp_path):
    directory = write_nwpu(tmp_path)
    splits = [sample.split for sample in data.load("nwpu", tmp_path).samples]
    assert Counter(splits) == {"train": 14, "val": 6, "test": 5}

    for path in list(directory.glob("positive*/*"))[:10]:
        path.unlink()
    partial_dataset = data.load("nwpu", tmp_path)
    assert [sample.split for sample in partial_dataset.samples] == splits
    assert len(partial_dataset.get_available_samples("all")) == 15


@pytest.mark.parametrize(
    ("name", "label_directory", "image_directory"),
    [
        ("dior", "DIOR/Annotations/Horizontal Bounding Boxes", "DIOR/JPEGImages-trainval"),
        ("dior", "dior/Annotations/trainval", "dior/Images/trainval"),
        ("hrrsd", "HRRSD/OPT2017/Annotations", "HRRSD/OPT2017/JPEGImages"),
    ],
)
def test_paper_subset_keeps_only_ten_classes(tmp_path, name, label_directory, image_directory):
    class_names = ["baseball diamond", "groundtrackfield", "chimney"]
    for stem, labels in (("00001", [0, 2, 1]), ("00002", [2])):
        xml = make_voc_xml([(label, 1, 2, 30, 40) for label in labels], (200, 200), class_names)
        write_files(
            tmp_path, f"{image_directory}/{stem}.jpg", {f"{label_directory}/{stem}.xml": xml}
        )
    ignored_files = {
        f"{label_directory}/~00001.xml": "invalid",
        "DIOR/Annotations/Oriented Bounding Boxes/00001.xml": "invalid",
    }
    write_files(tmp_path, ignored_files)

    [sample] = data.load(name, tmp_path).samples
    assert sample.image.name == "00001.jpg"
    assert sample.classes == ["baseball-field", "ground-track-field"]


def test_papers_subset_does_not_modify_its_input():
    objects = [("ship", (1, 2, 3, 4), False), ("chimney", (1, 2, 3, 4), False)]
    original = Sample("a", Path("a.xml")).with_objects(objects)
    [selected] = data.papers_subset([original], {"test": 1})
    assert (selected.classes, selected.split) == (["ship"], "test")
    assert (original.classes, original.split) == (["ship", "chimney"], "")


@pytest.mark.parametrize(
    ("name", "image_count", "box_count", "test_image_count"),
    [
        ("nwpu", 650, 3896, 130),
        ("dior", 6997, 50441, 1400),
        ("hrrsd", 17016, 43168, 3404),
        ("dota10", 1763, 39403, 429),
    ],
)
def test_real_dataset_counts(
    real_data_root, capsys, name, image_count, box_count, test_image_count
):
    if not (real_data_root / BUILTIN_DATASETS[name].directory).exists():
        pytest.skip(f"{name} is not in {real_data_root}")
    data.main([name, "--data-root", str(real_data_root), "--json"])
    statistics = json.loads(capsys.readouterr().out)
    assert (statistics["images"], statistics["boxes"]) == (image_count, box_count)
    assert statistics["splits"]["test"]["images"] == test_image_count


def test_missing_dataset_error_gives_download_instructions(tmp_path):
    with pytest.raises(InputError, match=r"python data\.py dior --download"):
        data.load("dior", tmp_path)
    with pytest.raises(InputError, match="TGRS-HRRSD-Dataset"):
        download_dataset("hrrsd", tmp_path)


def test_data_root_expands_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MGDAT_DATA", "~/datasets")
    assert resolve_data_root(None) == tmp_path / "datasets"


def test_downloads_only_while_files_are_missing(
    tmp_path, monkeypatch, capsys, server_url, nwpu_md5
):
    archives = [Archive(server_url, "nwpu.zip", nwpu_md5)]
    patch_builtin_dataset(monkeypatch, "nwpu", archives=archives, image_count=25)
    flags = ["nwpu", "--download", "--data-root", str(tmp_path / "root"), "--json"]
    data.main(flags)
    output = capsys.readouterr()
    assert json.loads(output.out)["images_on_disk"] == 25
    assert "CC BY-NC 4.0" in output.err

    (tmp_path / "nwpu.zip").unlink()  # Any further download fails.
    data.main(flags)
    assert "already" in capsys.readouterr().err
    next((tmp_path / "root").rglob("001.txt")).unlink()
    with pytest.raises(InputError, match="could not download"):
        data.main(flags)


@pytest.mark.parametrize("fault", ["checksum", "url", "truncated"])
def test_failed_download_leaves_no_files(tmp_path, monkeypatch, server_url, nwpu_md5, fault):
    (tmp_path / "truncated.zip").write_bytes((tmp_path / "nwpu.zip").read_bytes()[:1000])
    archive = {
        "checksum": Archive(server_url, "nwpu.zip", md5="0" * 32),
        "url": Archive(server_url, "missing.zip", nwpu_md5),
        "truncated": Archive(server_url, "truncated.zip", md5=None),
    }[fault]
    patch_builtin_dataset(monkeypatch, "nwpu", archives=[archive])
    with pytest.raises(InputError, match="could not download"):
        download_dataset("nwpu", tmp_path / "root")
    assert list((tmp_path / "root").iterdir()) == []


def test_download_restores_missing_files_and_keeps_edited_ones(
    tmp_path, monkeypatch, server_url, nwpu_md5
):
    archives = [Archive(server_url, "nwpu.zip", nwpu_md5)]
    patch_builtin_dataset(monkeypatch, "nwpu", archives=archives, image_count=25)
    directory = write_nwpu(tmp_path / "root", image_count=2)
    (directory / "ground truth/001.txt").write_text("(1,2),(3,4),2")
    (directory / "positive image set/002.jpg").write_bytes(b"")

    download_dataset("nwpu", tmp_path / "root")
    samples = data.load("nwpu", tmp_path / "root").samples
    assert [sample.state for sample in samples] == ["labelled"] * 25
    assert samples[0].classes == ["ship"]
    assert list((tmp_path / "root").iterdir()) == [directory]


def write_dota(root):
    """Write two scenes with a plane, and one with no object of the ten classes."""
    for split, stem, class_name in [
        ("train", "P0000", "plane"),
        ("train", "P0001", "helicopter"),
        ("val", "P0002", "plane"),
    ]:
        labels = f"gsd:0.5\n10 20 50 20 50 60 10 60 {class_name} 0\n"
        label_file = {f"DOTAv1/labels/{split}_original/{stem}.txt": labels}
        write_files(root, f"DOTAv1/images/{split}/{stem}.jpg", label_file)


@pytest.mark.parametrize("is_extracted", [False, True])
def test_dota10_is_cut_from_downloaded_or_extracted_dota(
    tmp_path, monkeypatch, capsys, server_url, is_extracted
):
    root = tmp_path / "root"
    if is_extracted:
        write_dota(root)
    else:
        write_dota(tmp_path / "contents")
        shutil.make_archive(tmp_path / "DOTAv1", "zip", tmp_path / "contents")
    patch_builtin_dataset(monkeypatch, "dota10", archives=[Archive(server_url, "DOTAv1.zip", None)])

    download_dataset("dota10", root)
    assert "2 labelled images instead of 1,763" in capsys.readouterr().err
    expected_directories = {"DOTA10", "DOTAv1"} if is_extracted else {"DOTA10"}
    assert {path.name for path in root.iterdir()} == expected_directories
    samples = data.load("dota10", root).samples
    assert {sample.name: sample.split for sample in samples} == {"P0000": "train", "P0002": "test"}
    assert (samples[0].classes, samples[0].boxes.tolist()) == (["airplane"], [[10, 20, 50, 60]])
