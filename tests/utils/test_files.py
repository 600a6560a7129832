import errno
import os

import pytest

from helpers import write_files
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import (
    DETECTIONS_INFO,
    JOURNAL_FILE,
    OUTPUT_MARKER,
    list_files,
    read_json,
    write_atomic,
    write_json,
)


def list_names(root, problems=None):
    return [path.relative_to(root).as_posix() for path in list_files(root, problems)]


def test_listing_skips_hidden_files_and_redundant_symlinks(tmp_path):
    root = tmp_path / "dataset"
    write_files(root, "a.jpg", "._a.jpg", "~a.jpg", "site/b.jpg", "../other/c.jpg", "../d.jpg")
    links = {"site/loop": root, "up": tmp_path, "alias": root / "site", "self": root / "self"}
    for link, target in (links | {"more": tmp_path / "other"}).items():
        (root / link).symlink_to(target)
    assert list_names(root) == ["a.jpg", "self", "more/c.jpg", "site/b.jpg"]


def test_listing_skips_outputs_but_not_images_beside_them(tmp_path):
    write_files(tmp_path, "pictures/a.jpg", "output/b.jpg")
    write_files(tmp_path, "run/pictures/c.jpg", {"run/settings.json": "", "run/metrics.jsonl": ""})
    outputs = [JOURNAL_FILE, OUTPUT_MARKER, "counts.csv", "geojson/b.geojson", "pictures/b.jpg"]
    write_files(tmp_path / "output", dict.fromkeys(outputs, ""))
    write_files(tmp_path, "copy/pictures/b.jpg")
    write_json(tmp_path / "copy/detections.json", {"info": DETECTIONS_INFO})
    assert list_names(tmp_path) == ["copy/detections.json", "output/b.jpg", "pictures/a.jpg"]
    assert list_names(tmp_path / "output") == ["b.jpg"]


def test_subdirectory_that_cannot_be_opened_is_reported(tmp_path, monkeypatch, capsys):
    write_files(tmp_path, "private/a.jpg", "public/b.jpg")
    scandir = os.scandir

    def deny_private_directory(path):  # File permissions would not apply to the superuser.
        if path.name == "private":
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_private_directory)
    expected = f"{tmp_path / 'private'} cannot be opened, so it is skipped: Permission denied"
    problems = []
    assert list_names(tmp_path, problems) == list_names(tmp_path) == ["public/b.jpg"]
    assert problems == [expected]
    assert capsys.readouterr().err == f"warning: {expected}\n"
    with pytest.raises(PermissionError):
        list_files(tmp_path / "private")


def test_deeply_nested_json_is_rejected(tmp_path):
    (tmp_path / "a.json").write_text("[" * 200_000 + "]" * 200_000)
    with pytest.raises(InputError, match=r"a\.json is not a JSON file: it is nested too deeply"):
        read_json(tmp_path / "a.json")


def test_file_name_of_maximum_length_is_written(tmp_path):
    write_json(path := tmp_path / ("a" * 255), [1])
    assert read_json(path) == [1]


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(OSError(errno.ENOSPC, "No space"), InputError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failed_write_leaves_only_the_original_file(tmp_path, error, expected_type):
    (path := tmp_path / "a.txt").write_text("original")

    def write_and_fail(file):
        file.write(b"partial")
        raise error

    with pytest.raises(expected_type):
        write_atomic(path, write_and_fail)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "original"
