"""The files of a training run."""

import shutil

import pytest

import train
from helpers import format_flags, read_metrics, run_training, write_files
from mgdat_kit.training import summary
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import OUTPUT_MARKER
from mgdat_kit.utils.locking import acquire_lock


def read_files(directory):
    """Return the contents of the files below `directory`, except hidden ones, by path."""
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def test_a_run_directory_is_never_overwritten_or_shared(run_settings, tmp_path):
    run_training(run_settings, stop_step=1)
    with pytest.raises(InputError, match="not empty: add --resume"):
        run_training(run_settings)
    with acquire_lock(tmp_path / "run"), pytest.raises(InputError, match="another process"):
        run_training(run_settings, resume=True)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["results.json", "settings.json"])
def test_a_users_directory_is_rejected_and_unchanged(run_settings, tmp_path, name, resume):
    write_files(tmp_path / "run", {name: "mine"})
    with pytest.raises(InputError, match="give another --out"):
        run_training(run_settings, resume=resume)
    assert [path.read_text() for path in (tmp_path / "run").iterdir()] == ["mine"]


def test_resume_starts_a_new_run_and_only_evaluates_a_finished_one(
    run_settings, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(summary, "get_version_info", dict)  # The checkout may change meanwhile.
    flags = [*format_flags(run_settings), "--threshold=0.1", "--resume"]
    paths = [tmp_path / "run" / name for name in ("checkpoint.pt", "metrics.jsonl", "results.json")]
    train.main(flags)
    expected_stdout = capsys.readouterr().out
    expected_contents = [path.read_bytes() for path in paths]
    assert "mAP" in expected_stdout

    train.main(flags)
    assert capsys.readouterr().out == expected_stdout
    assert [path.read_bytes() for path in paths] == expected_contents


@pytest.mark.parametrize("has_marker", [True, False], ids=["current", "released"])
def test_a_finished_run_without_its_checkpoint_is_not_restarted(run_settings, tmp_path, has_marker):
    run_training(run_settings, method="source-only")
    (tmp_path / "run/checkpoint.pt").unlink()
    if not has_marker:
        (tmp_path / "run" / OUTPUT_MARKER).unlink()
    expected = read_files(tmp_path / "run")
    with pytest.raises(InputError, match=r"has results\.json but no checkpoint\.pt"):
        run_training(run_settings, resume=True, method="source-only")
    assert read_files(tmp_path / "run") == expected


def test_resume_stops_before_it_would_replace_a_users_file(run_settings, tmp_path):
    run_training(run_settings, stop_step=1)
    for name in ("settings.json", "splits.json", "metrics.jsonl", "results.json", "model.pt"):
        path = tmp_path / "run" / name
        with path.open("a") as file:
            file.write("\n")
        expected = read_files(tmp_path / "run")
        with pytest.raises(InputError, match=f"{name} was .* rename or move"):
            run_training(run_settings, resume=True)
        assert read_files(tmp_path / "run") == expected
        path.rename(path.with_name(f"my-{name}"))
    assert run_training(run_settings, resume=True, stop_step=2)["step"] == 2


def test_a_users_picture_is_kept_with_a_warning(run_settings, tmp_path, capsys):
    run_training(run_settings, stop_step=1)
    name = "pictures/pseudo-labels-000004.jpg"
    write_files(tmp_path / "run", {name: "mine"})
    assert run_training(run_settings, resume=True, stop_step=4)["step"] == 4
    assert (tmp_path / "run" / name).read_text() == "mine"
    assert "000004.jpg was created or edited" in capsys.readouterr().err


def test_a_copied_checkpoint_resumes_without_replacing_the_files_beside_it(run_settings, tmp_path):
    run_training(run_settings, stop_step=1)
    copy = write_files(tmp_path / "copy", {"splits.json": "mine"})
    shutil.copy(tmp_path / "run/checkpoint.pt", copy)
    run_settings |= {"out": str(copy)}
    with pytest.raises(InputError, match=r"splits\.json was created or edited"):
        run_training(run_settings, resume=True)
    (copy / "splits.json").unlink()
    assert run_training(run_settings, resume=True, stop_step=2)["step"] == 2


def test_tensorboard_mirrors_the_metrics_and_images(run_settings, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_training(run_settings, stop_step=4, tensorboard=True)
    accumulator = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    expected_losses = [row["loss"] for row in read_metrics(run_settings["out"])]
    assert [event.value for event in accumulator.Scalars("loss")] == expected_losses
    assert "pseudo-labels" in accumulator.Tags()["images"]
