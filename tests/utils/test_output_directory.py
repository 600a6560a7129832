"""An output directory has one owner, and never replaces a user's file."""

import shutil

import pytest

from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import OUTPUT_MARKER
from mgdat_kit.utils.output_directory import open_output_directory


def write_result(path, value, command="detect", resume=True, released_files=None):
    with open_output_directory(path, command, resume, released_files) as directory:
        directory.write_json("layers/result.json", value)


@pytest.mark.parametrize("resume", [False, True])
def test_a_users_directory_is_rejected_and_unchanged(tmp_path, resume):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"not an output directory of detect\.py"):
        write_result(tmp_path, 1, resume=resume)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_directory_with_only_hidden_files_is_empty(tmp_path):
    (tmp_path / ".DS_Store").touch()
    write_result(tmp_path, 1, resume=False)
    assert (tmp_path / "layers/result.json").read_text() == "1\n"


def test_only_the_same_command_reopens_a_directory_and_only_with_resume(tmp_path):
    write_result(tmp_path, 1)
    with pytest.raises(InputError, match=r"not an output directory of train\.py"):
        write_result(tmp_path, 2, command="train", released_files=["layers/result.json"])
    with pytest.raises(InputError, match="add --resume"):
        write_result(tmp_path, 2, resume=False)
    assert (tmp_path / "layers/result.json").read_text() == "1\n"


def test_an_open_directory_is_locked(tmp_path):
    with (
        open_output_directory(tmp_path, "detect", resume=False),
        pytest.raises(InputError, match="another process"),
    ):
        write_result(tmp_path, 1)


def test_a_copied_directory_with_a_truncated_marker_line_resumes(tmp_path):
    write_result(tmp_path / "first", 1)
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    with (copy / OUTPUT_MARKER).open("a") as marker:
        marker.write("\n0a1b")
    for value in (2, 3):
        write_result(copy, value)
    assert (copy / "layers/result.json").read_text() == "3\n"


@pytest.mark.parametrize("name", ["written.json", "created.json"])
def test_a_file_that_the_user_edited_or_created_is_never_replaced_or_removed(tmp_path, name):
    with open_output_directory(tmp_path, "detect", resume=False) as directory:
        directory.write_json("written.json", 1)
        (tmp_path / name).write_text("2\n")
        with pytest.raises(InputError, match=f"{name} was created or edited"):
            directory.write_json(name, 3)
        directory.remove(name)
        assert (tmp_path / name).read_text() == "2\n"


def test_remove_deletes_an_unedited_file(tmp_path):
    with open_output_directory(tmp_path, "detect", resume=False) as directory:
        directory.write_json("written.json", 1)
        directory.remove("written.json")
    assert not (tmp_path / "written.json").exists()


def test_released_files_are_adopted_once(tmp_path):
    (tmp_path / "layers").mkdir()
    (tmp_path / "layers/result.json").write_text("0\n")
    (tmp_path / OUTPUT_MARKER).touch()
    released_files = ["layers/result.json", "absent.json"]
    write_result(tmp_path, 1, released_files=released_files)
    assert (tmp_path / "layers/result.json").read_text() == "1\n"

    (tmp_path / "layers/result.json").write_text("mine")
    with pytest.raises(InputError, match="created or edited"):
        write_result(tmp_path, 2, released_files=released_files)
