import argparse
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

import experiments
import reproduce
import shared_runs
import shifts
import tables
from helpers import (
    assert_same_state,
    format_flags,
    make_tiny_settings,
    make_voc_xml,
    run_training,
    write_files,
)
from mgdat_kit.checkpoint import load_checkpoint
from mgdat_kit.utils.errors import InputError


@pytest.mark.parametrize(
    "overrides",
    [{"lambda_dis": 0.1, "ema": 0.5}, {"method": "rfa-net"}, {"recipe": "plus"}],
    ids=str,
)
def test_shared_burn_up_is_bit_identical_to_a_complete_run(run_settings, tmp_path, overrides):
    settings = shared_runs.assign_run_directory(
        make_tiny_settings(run_settings | overrides), tmp_path, "row"
    )
    shared_runs.run_burn_up(shared_runs.get_burn_up_settings(settings))
    shared_runs.run_training(settings := shared_runs.get_training_settings(settings))
    assert_same_state(load_checkpoint(Path(settings.out)), run_training(run_settings, **overrides))


def test_rows_that_differ_in_test_zoom_share_a_model(run_settings, tmp_path):
    rows = [run_settings | {"recipe": "plus", "test_zoom": zooms} for zooms in ((1.0,), (1.0, 3.0))]
    first, second = (
        shared_runs.get_training_settings(
            shared_runs.assign_run_directory(make_tiny_settings(row), tmp_path, "row")
        )
        for row in rows
    )
    assert (first.out, first.test_zoom) == (second.out, ())


def test_tables_and_figures_share_runs_and_skip_finished_ones(run_settings, tmp_path):
    pytest.importorskip("matplotlib")
    flags = ["table5", "figure6", "figure8", "--rows", "MGDAT", "0.001", "0.1", "--seeds", "0"]
    flags += format_flags(run_settings)
    reproduce.main(flags)
    out = tmp_path / "run"
    modification_times = {
        path: path.stat().st_mtime_ns for path in out.glob("runs/*/checkpoint.pt")
    }
    assert len(modification_times) == 3  # one burn-up; MGDAT, which is lambda_dis 0.001; and 0.1
    assert {path.name for path in out.glob("figure*.??g")} == {
        "figure5.jpg",
        "figure6.png",
        "figure8.png",
    }
    reproduce.main(flags)
    assert not list(out.glob("runs/*/results-train.json"))
    reproduce.main(["table5", "--split", "train", "--rows", "MGDAT", *flags[7:]])
    assert len(list(out.glob("runs/*/results-train.json"))) == 1
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}


def interrupt_parent_process(settings):
    Path(settings.out).mkdir(parents=True)
    if len(list(Path(settings.out).parent.iterdir())) == 1:
        os.kill(os.getppid(), signal.SIGINT)
    time.sleep(1)  # as a run takes a moment to save


def test_no_further_run_starts_after_ctrl_c(run_settings, tmp_path, monkeypatch, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    monkeypatch.setattr(shared_runs, "run_burn_up", interrupt_parent_process)
    seeds = [make_tiny_settings(run_settings | {"seed": n}) for n in range(4)]
    rows = [shared_runs.assign_run_directory(settings, tmp_path, "row") for settings in seeds]
    with pytest.raises(KeyboardInterrupt):
        shared_runs.run_all([shared_runs.Evaluation(row, "test", True) for row in rows], 1)
    assert len(list(tmp_path.glob("runs/*"))) == 1


@pytest.mark.parametrize("rows", [["MGDAT"], ["MGDAT", "0.1", "w/o PFB"]])
def test_rejects_missing_or_unknown_row_and_lists_the_rows(run_settings, capsys, rows):
    with pytest.raises(SystemExit):
        reproduce.main(["table5", "figure6", "--rows", *rows, *format_flags(run_settings)])
    assert "table5: MGDAT 'w/o PFA'" in capsys.readouterr().err


def test_reports_missing_target_images_before_burn_up(run_settings):
    shutil.rmtree(Path(run_settings["target"], "images"))
    with pytest.raises(InputError, match="training images is on disk"):
        reproduce.main(["table2", "--rows", "MGDAT", "--seeds", "0", *format_flags(run_settings)])
    assert not list(Path(run_settings["out"]).rglob("checkpoint.pt"))


def split_table(table):
    """Return the lines of `table` without the padding that aligns its columns."""
    return [" ".join(line.split()) for line in table.splitlines()]


def test_table_has_mean_std_and_paper_map():
    coverage = {"images": 2, "images_in_split": 9, "split": "test", "source_mAP": 1}
    seeds = [coverage | {"AP": {"a|b": value}, "mAP": value} for value in (40, 50, 60)]
    lines = split_table(tables.format_results_table({"MGDAT": seeds}, {"MGDAT": 55.07}))
    assert lines[0] == r"| | a\|b | mAP | source mAP | seeds | the paper's mAP |"
    assert lines[2] == "| MGDAT | 50.0 ± 10.0 | 50.0 ± 10.0 | 1.0 ± 0.0 | 3 | 55.07 |"


def test_a_run_made_by_other_code_is_not_reused(run_settings, tmp_path, monkeypatch):
    def get_run_directory():
        shared_runs.hash_source_code.cache_clear()
        return shared_runs.assign_run_directory(
            make_tiny_settings(run_settings), tmp_path, "row"
        ).out

    monkeypatch.setattr(shared_runs, "ROOT", tmp_path)
    (tmp_path / "mgdat.py").write_text("ALPHA = 0.9996")
    first, again = get_run_directory(), get_run_directory()
    (tmp_path / "mgdat.py").write_text("ALPHA = 0.9")
    assert first == again != get_run_directory()
    shared_runs.hash_source_code.cache_clear()


def test_the_shifts_table_has_gains_the_gap_closed_and_false_detections():
    def make_results(*scores):
        return [
            {"mAP": score, "false_detections": {"ship": 3, "bridge": score}} for score in scores
        ]

    table = tables.format_shifts_table(
        {
            "Source-only": {"a": make_results(20, 40), "b": make_results(10, 10)},
            "Plus": {"a": make_results(50, 50), "b": make_results(8, 8)},
            "Oracle": {"a": make_results(80, 80)},
        }
    )
    assert split_table(table)[2:9] == [
        "| Source-only | 30.0 ± 14.1 | 10.0 ± 0.0 | 20.0 |",
        "| Plus | 50.0 ± 0.0 | 8.0 ± 0.0 | 29.0 |",
        "| Oracle | 80.0 ± 0.0 | | |",
        "| change: Plus | +20.0 | -2.0 | +9.0 |",
        "| gap closed | 40% | | 40% |",
        "| false detections: Source-only | 33 | 13 | 23 |",
        "| false detections: Plus | 53 | 11 | 32 |",
    ]


@pytest.fixture
def ssdd_root(tmp_path, monkeypatch):
    """A data root with empty files under SSDD's listed names, and no other dataset."""
    monkeypatch.setenv("MGDAT_DATA", str(tmp_path))
    for name in (shifts.SPLITS_DIRECTORY / "SSDD.txt").read_text().split():
        path = tmp_path / f"SSDD/images/{name}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return tmp_path


@pytest.mark.parametrize("name", [name for name in experiments.EXPERIMENTS if "shifts" in name])
def test_rows_of_one_shift_are_distinct_runs_and_need_no_other_dataset(name, ssdd_root):
    args = argparse.Namespace(out=ssdd_root, shifts=["SSDD"], rows=[], seeds=[0], split=None)
    plan = reproduce.make_plan(name, args, ["--preset", "cpu"])
    runs = [by_title["NWPU → SSDD"][0].settings for by_title in plan.values()]
    assert {settings.target for settings in runs} == {str(ssdd_root / "SSDD")}
    assert len({settings.out for settings in runs}) == len(experiments.EXPERIMENTS[name].rows)


def test_rejects_dataset_that_differs_from_its_image_list(ssdd_root):
    (ssdd_root / "SSDD/images/test/extra.jpg").touch()
    with pytest.raises(InputError, match="in 1 images, such as test/extra"):
        shifts.prepare_shift("SSDD", ssdd_root, ssdd_root)


def test_dior_shift_uses_exactly_the_listed_images(tmp_path, monkeypatch):
    for name in ("00001", "00002", "00003"):
        write_files(tmp_path, {f"DIOR/Annotations/{name}.xml": make_voc_xml([(0, 1, 1, 9, 9)])})
        (tmp_path / "DIOR/Images").mkdir(exist_ok=True)
        (tmp_path / f"DIOR/Images/{name}.jpg").touch()
    monkeypatch.setattr(shifts, "SPLITS_DIRECTORY", tmp_path)
    (tmp_path / "DIOR.txt").write_text("00002\n00004\n")
    with pytest.raises(InputError, match="only 1 of the 2 images"):
        shifts.prepare_shift("DIOR", tmp_path, tmp_path / "out")
    (tmp_path / "DIOR.txt").write_text("00002\n")
    target = shifts.prepare_shift("DIOR", tmp_path, tmp_path / "out")["target"]
    assert sorted(os.listdir(target)) == ["00002.jpg", "00002.xml"]
