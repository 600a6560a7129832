"""detect.py's output directory, with a detector that outputs `DETECTIONS` for every image."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import detect
from helpers import read_test_dataset, write_files, write_georeferenced_raster
from mgdat_kit.images import list_images
from mgdat_kit.inference import output_directory
from mgdat_kit.inference.detector import Detector
from mgdat_kit.structures import Detections
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import JOURNAL_FILE

SHIP, AIRPLANE = 0, 1
DETECTIONS = Detections(
    np.array([[10, 10, 30, 30], [50, 10, 70, 30], [12, 12, 20, 20], [50, 40, 70, 60]], np.float32),
    np.array([SHIP, AIRPLANE, SHIP, AIRPLANE]),
    np.array([0.875, 0.75, 0.625, 0.25], np.float32),  # The third box is inside the first.
)
OUT = Path("out")


@pytest.fixture(scope="module")
def detector(pinned_run):
    return Detector(pinned_run)


@pytest.fixture(autouse=True)
def predicted_names(detector, tmp_path, monkeypatch):
    """Write images/a.tif and images/b.tif. Returns the names of the images given to the model."""
    names = []

    def predict_images(samples):
        for sample in samples:
            names.append(sample.name)
            yield SimpleNamespace(error=None, size=(80, 64), merge_detections=lambda: DETECTIONS)

    monkeypatch.setattr(detector, "predict_images", predict_images)
    monkeypatch.setattr(detect, "Detector", lambda *args, **kwargs: detector)
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    write_image("a.tif", 0)
    write_image("b.tif", 1000)
    return names


def write_image(name, offset):
    """Write a raster of 80 x 64 px at 2 m/px, `offset` metres east of images/a.tif."""
    write_georeferenced_raster(Path("images", name), "EPSG:32633", 500_000 + offset, 4_000_000, 2)


def run_detect(*flags, out=OUT):
    detect.main(["run", "images", "--out", str(out), *flags])


def read_counts():
    _, *rows = csv.reader((OUT / "counts.csv").read_text("utf-8-sig").splitlines())
    return {name: [int(count) for count in counts] for name, *counts in rows}


def read_features(name="detections.geojson"):
    return json.loads((OUT / name).read_text())["features"]


def read_files(directory=OUT):
    paths = [path for path in directory.rglob("[!.]*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_nested_box_is_saved_but_not_counted():
    run_detect()
    assert read_counts() == {"a.tif": [1, 1], "b.tif": [1, 1]}
    assert len(json.loads((OUT / "detections.json").read_text())["annotations"]) == 8
    own_features = read_features("geojson/a.tif.geojson")
    assert [feature["properties"]["score"] for feature in own_features] == [0.875, 0.75]
    assert read_features() == own_features + read_features("geojson/b.tif.geojson")


def test_classes_flag_filters_every_file():
    run_detect("--classes", "Airplane", "--threshold", "0.25")
    coco = json.loads((OUT / "detections.json").read_text())
    assert coco["categories"] == [{"id": 1, "name": "airplane"}]
    assert [row["category_id"] for row in coco["annotations"]] == [1] * 4
    assert read_counts() == {"a.tif": [2], "b.tif": [2]}
    assert [feature["properties"]["class"] for feature in read_features()] == ["airplane"] * 4
    with pytest.raises(InputError, match="--classes tank is not among"):
        run_detect("--classes", "tank", "--resume")


def test_thresholds_file_overrides_the_threshold_of_its_classes():
    results = {"by_class": {"airplane": {"best_threshold": 0.25}}}
    Path("results.json").write_text(json.dumps(results))
    run_detect("--thresholds", "results.json", "--threshold", "0.9")
    assert read_counts()["a.tif"] == [0, 2]


def test_threshold_below_the_minimum_score_is_rejected(capsys):
    with pytest.raises(SystemExit):
        run_detect("--threshold", "0.01")
    assert "--threshold must be from 0.05" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first_flags", "second_flags"),
    [([], ["--threshold", "0.2"]), (["--classes", "ship"], []), (["--no-pictures"], [])],
)
def test_recount_equals_a_new_run_and_skips_the_model(predicted_names, first_flags, second_flags):
    run_detect(*first_flags)
    run_detect("--resume", *second_flags)
    assert predicted_names == ["a", "b"]
    run_detect(*second_flags, out="new")
    assert read_files() == read_files(Path("new"))


def test_recount_without_pictures_removes_outdated_ones():
    run_detect()
    run_detect("--resume", "--no-pictures", "--threshold", "0.2")
    assert list(OUT.glob("pictures/*")) == []


def test_totals_and_merged_layer_count_an_object_in_two_images_once(capsys, monkeypatch):
    monkeypatch.setattr(DETECTIONS, "labels", np.full(4, AIRPLANE))
    write_image("b.tif", 80)  # Its box at x = 10 is the box at x = 50 of a.tif.
    run_detect()
    assert read_counts() == {"a.tif": [0, 2], "b.tif": [0, 2]}
    assert len(read_features()) == 3
    output_lines = capsys.readouterr().out.splitlines()
    assert output_lines[1].split()[:2] == ["airplane", "3"]
    assert output_lines[-1].startswith("3 objects in 2 images")

    # As a label file, the layer still gives each image both of its objects.
    (OUT / "detections.geojson").rename("images/objects.geojson")
    assert [len(sample.boxes) for sample in read_test_dataset("images").samples] == [2, 2]


def test_invalid_georeference_costs_only_the_geojson(capsys):
    write_georeferenced_raster(Path("images/b.tif"), "EPSG:4326", 500_000, 4_000_000, 2)
    run_detect()
    assert "no GeoJSON" in capsys.readouterr().err
    assert list(read_counts()) == ["a.tif", "b.tif"]
    assert {feature["properties"]["image"] for feature in read_features()} == {"a.tif"}


def test_resume_drops_renamed_and_deleted_images(predicted_names):
    run_detect()
    Path("images/a.tif").rename("images/c.tif")
    Path("images/b.tif").unlink()
    run_detect("--resume")
    assert predicted_names == ["a", "b", "c"]
    run_detect(out="new")
    assert read_files() == read_files(Path("new"))


def test_directory_of_the_user_is_rejected_and_unchanged():
    write_files(OUT, "mine.jpg", {"geojson/a.tif.geojson": "mine"})
    files = read_files()
    for flags in ([], ["--resume"]):
        with pytest.raises(InputError, match="not empty"):
            run_detect(*flags)
    assert read_files() == files
    assert OUT / "mine.jpg" in list_images(Path())


@pytest.mark.parametrize(
    "name", ["detections.geojson", "counts.csv", "geojson/b.tif.geojson", "pictures/b.tif.jpg"]
)
def test_recount_changes_nothing_if_it_would_replace_an_edited_file(name):
    run_detect()
    (OUT / name).write_text("edited")
    files = read_files()
    with pytest.raises(InputError, match=f"{Path(name).name} was created or edited"):
        run_detect("--resume", "--threshold", "0.2")
    assert read_files() == files
    (OUT / name).rename("edited")
    run_detect("--resume", "--threshold", "0.2")
    assert read_files().keys() == files.keys()


def test_resume_keeps_edited_files_of_unchanged_and_deleted_images():
    run_detect()
    edited_files = {"geojson/a.tif.geojson": b"edited", "geojson/b.tif.geojson": b"edited"}
    write_files(OUT, edited_files)
    Path("images/b.tif").unlink()
    write_image("c.tif", 2000)
    run_detect("--resume")
    assert list(read_counts()) == ["a.tif", "c.tif"]
    assert edited_files.items() <= read_files().items()


def test_second_process_cannot_share_the_directory(monkeypatch):
    def run_second_command(*args):
        run_detect("--resume")

    monkeypatch.setattr(output_directory, "draw_overview", run_second_command)
    with pytest.raises(InputError, match="is using"):
        run_detect()


def test_file_names_of_the_maximum_length_get_distinct_outputs():
    for name in "ab":
        Path(f"images/{name}.tif").rename(f"images/{'é' * 125}{name}.tif")
    run_detect()
    assert [len(name.encode()) for name in read_counts()] == [255, 255]
    assert len(list(OUT.glob("geojson/*"))) == len(list(OUT.glob("pictures/*"))) == 2


@pytest.mark.parametrize("is_killed", [False, True])
def test_resume_after_an_interruption_equals_a_new_run(predicted_names, monkeypatch, is_killed):
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(output_directory, "draw_overview", interrupt)
        run_detect()
    assert list(read_counts()) == ["a.tif"]
    if is_killed:
        (OUT / "detections.json").unlink()
        with (OUT / JOURNAL_FILE).open("a") as journal:
            journal.write('{"path": "trunca')
    with pytest.raises(InputError, match="add --resume"):
        run_detect()
    run_detect("--resume")
    run_detect("--resume")
    assert predicted_names == ["a", "b"]
    run_detect(out="new")
    assert read_files() == read_files(Path("new"))


def test_output_directory_inside_the_input_is_not_an_input(predicted_names):
    run_detect(out="images/out")
    run_detect("--resume", out="images/out")
    assert predicted_names == ["a", "b"]


@pytest.fixture
def format_1_output(tmp_path):
    """Write the output of release 0.2.0 with --classes airplane, resumed to add a.tif."""
    files = json.loads(Path(__file__).with_name("output_format_1.json").read_text())
    journal = files[JOURNAL_FILE].replace("<root>", tmp_path.as_posix())
    for image in Path("images").iterdir():
        signature = [image.stat().st_size, image.stat().st_mtime_ns]
        journal = journal.replace(f"<signature of {image.name}>", str(signature))
    write_files(OUT, files | {JOURNAL_FILE: journal}, "pictures/a.tif.jpg", "pictures/b.tif.jpg")


def test_format_1_output_resumes_and_recounts(format_1_output, predicted_names):
    files = read_files()
    run_detect("--resume", "--classes", "airplane")
    assert read_files() == files
    run_detect("--resume", "--classes", "airplane", "--threshold", "0.2")
    assert read_counts() == {"a.tif": [2], "b.tif": [2]}
    assert predicted_names == []
    run_detect("--resume")  # That release did not save the ships.
    assert read_counts() == {"a.tif": [1, 1], "b.tif": [1, 1]}
    assert predicted_names == ["a", "b"]


@pytest.mark.parametrize("name", ["detections.geojson", "detections.json", "geojson/a.tif.geojson"])
def test_edited_file_in_format_1_output_is_not_replaced(format_1_output, name):
    (OUT / name).write_text((OUT / name).read_text().replace("0.75", "0.99"))
    files = read_files()
    with pytest.raises(InputError, match=f"{Path(name).name} was created or edited"):
        run_detect("--resume", "--classes", "airplane", "--threshold", "0.2")
    assert read_files() == files
