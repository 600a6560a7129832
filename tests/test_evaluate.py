import json

import numpy as np
import pytest

import evaluate
from helpers import run_training, write_dataset
from mgdat_kit.structures import Detections, Sample
from mgdat_kit.utils.errors import InputError


def compute_ap(gt_boxes, boxes, metric="area", difficult_indices=(), crowd_indices=()):
    """Return the AP of one image and one class. `boxes` are in order of descending score."""
    ignored_indices = {*difficult_indices, *crowd_indices}
    objects = [("ship", box, index in ignored_indices) for index, box in enumerate(gt_boxes)]
    sample = Sample("image", None).with_objects(objects)
    sample.crowd[list(crowd_indices)] = True
    detections = Detections(
        np.array(boxes, float).reshape(-1, 4), np.zeros(len(boxes), int), -np.arange(len(boxes))
    )
    return evaluate.score([detections], [sample], ["ship"], metric)["mAP"]


def run_command(capsys, *arguments):
    """Return the JSON that evaluate.py prints for `arguments`."""
    capsys.readouterr()
    evaluate.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("height", "expected_ap"), [(5, 0), (5.1, 100)])
def test_match_requires_iou_above_one_half(height, expected_ap):
    assert compute_ap([(0, 0, 10, 10)], [(0, 0, 10, height)]) == expected_ap


def test_duplicate_detection_is_not_reassigned_to_second_best_box():
    gt_boxes = [(0, 0, 10, 10), (2, 0, 12, 10)]
    assert compute_ap(gt_boxes, [(0, 0, 10, 10), (0.5, 0, 10.5, 10)]) == 50


def test_ignores_difficult_boxes_and_their_detections():
    regular_box, difficult_box = (0, 0, 10, 10), (20, 0, 30, 10)
    boxes = [difficult_box, difficult_box, regular_box]
    assert compute_ap([regular_box, difficult_box], boxes, difficult_indices=[1]) == 100


@pytest.mark.parametrize(
    ("first_box", "expected_ap"),
    [((10, 10, 20, 20), 100), ((94, 10, 104, 20), 100), ((96, 10, 106, 20), 50)],
)
def test_ignores_detections_mostly_inside_crowd_region(first_box, expected_ap):
    gt_boxes = [(200, 0, 210, 10), (0, 0, 100, 100)]
    assert compute_ap(gt_boxes, [first_box, gt_boxes[0]], crowd_indices=[1]) == expected_ap


def test_difficult_box_does_not_act_as_crowd_region():
    gt_boxes = [(200, 0, 210, 10), (0, 0, 100, 100)]
    assert compute_ap(gt_boxes, [(10, 10, 20, 20), gt_boxes[0]], difficult_indices=[1]) == 50


def test_regular_box_takes_precedence_over_crowd_region_with_higher_iou():
    gt_boxes = [(0, 0, 10, 8), (0, 0, 10, 10)]
    assert compute_ap(gt_boxes, [(0, 0, 10, 10)], crowd_indices=[1]) == 100


def test_11_point_recall_thresholds_are_exact_tenths():
    gt_boxes = [(20 * index, 0, 20 * index + 10, 10) for index in range(10)]
    assert compute_ap(gt_boxes, gt_boxes[:7], "11-point") == pytest.approx(100 * 8 / 11)


@pytest.mark.parametrize("metric", evaluate.METRICS)
def test_ap_is_zero_without_detections(metric):
    assert compute_ap([(0, 0, 10, 10)], [], metric) == 0


def test_checkpoint_reproduces_run_results_and_reports_training_overlap(
    run_settings, tmp_path, capsys
):
    run_training(run_settings)
    checkpoint_path = (tmp_path / "run/checkpoint.pt").rename(tmp_path / "moved.pt")
    with pytest.raises(InputError, match="--data"):  # Only settings.json has the target's path.
        run_command(capsys, checkpoint_path)

    results = run_command(capsys, checkpoint_path, "--data", run_settings["target"])
    assert results.items() <= json.loads((tmp_path / "run/results.json").read_text()).items()
    assert "6 of 6 evaluation images were in the unlabelled" in evaluate.format_results(results)

    evaluate.main([str(checkpoint_path), "--data", str(write_dataset(tmp_path / "new", seed=2))])
    report = capsys.readouterr().out
    assert "teacher (step 6) on new (all: 6 of 6 images), area AP" in report
    assert "training set" not in report

    evaluate.main([str(checkpoint_path), "--student", "--data", run_settings["source"]])
    report = capsys.readouterr().out
    assert report.startswith("mgdat student")
    assert "mAP is biased: 6 of 6 evaluation images were in the labelled training set" in report


@pytest.mark.parametrize("label_format", ["yolo", "voc", "coco"])
def test_objects_of_corrupt_and_deleted_images_are_false_negatives(
    pinned_run, tmp_path, capsys, label_format
):
    dataset_path = write_dataset(tmp_path / "dataset", label_format)
    next(tmp_path.glob("dataset/*/scene0.png")).write_bytes(b"not an image")
    next(tmp_path.glob("dataset/*/scene1.png")).unlink()
    results = run_command(capsys, pinned_run, "--data", dataset_path)
    assert sorted(results["images_missed"]) == ["scene0", "scene1"]
    assert results["boxes"]["airplane"] == 5


def test_excludes_images_without_label_file(pinned_run, tmp_path, capsys):
    dataset_path = write_dataset(tmp_path / "dataset")
    for index in range(4):
        (dataset_path / f"labels/scene{index}.txt").unlink()
    results = run_command(capsys, pinned_run, "--data", dataset_path)
    assert (results["images"], results["accounts"]["unlabelled"]) == (2, 4)


def test_rejects_class_map_with_unknown_class(pinned_run, tmp_path, capsys):
    dataset_path = write_dataset(tmp_path / "dataset")
    with pytest.raises(InputError, match="--class-map boat=ship"):
        run_command(capsys, pinned_run, "--data", dataset_path, "--class-map", "boat=ship")


def test_function_returns_what_command_prints(pinned_run, tmp_path, capsys):
    dataset_path = write_dataset(tmp_path / "dataset")
    results = evaluate.evaluate(pinned_run, dataset_path, metric="coco", classes=["Aeroplane"])
    assert capsys.readouterr().out == ""
    flags = "--data", dataset_path, "--metric", "coco", "--classes", "airplane"
    assert results == run_command(capsys, pinned_run, *flags)
    assert (results["boxes"], results["left_out"]) == ({"airplane": 5}, {"storage-tank": 5})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a run, or --detections with --data"),
        ({"detections": "results.json"}, "either a run, or --detections with --data"),
        ({"run": "run", "detections": "results.json", "data": "dataset"}, "either a run"),
        ({"detections": "results.json", "data": "dataset", "gsd": 0.5}, "--gsd require a run"),
        ({"run": "run", "metric": "COCO"}, "--metric must be one of area, 11-point, coco"),
        ({"run": "run", "split": "valid"}, "--split must be one of"),
    ],
)
def test_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        evaluate.evaluate(**options)


def test_reports_bias_for_val_split_and_for_images_of_parent_run(run_settings, tmp_path):
    source_path = tmp_path / "split-source"
    for seed, split in enumerate(("train", "val", "test"), 10):
        write_dataset(source_path / split, "voc", seed=seed)
    run_training(run_settings, source=str(source_path), method="source-only", stop_step=6)
    child_path = tmp_path / "child"
    new_source = write_dataset(tmp_path / "new-source", seed=20)
    child_settings = {"source": str(new_source), "method": "source-only", "out": str(child_path)}
    run_training(child_settings, stop_step=1, start_from=run_settings["out"], iterations=1)

    for run_path in (run_settings["out"], child_path):
        results = evaluate.evaluate(run_path, source_path, split="val")
        assert results["trained_on_with_labels"] == 6
        assert "mAP is biased: 6 of 6" in evaluate.format_results(results)
    assert evaluate.evaluate(child_path, source_path, split="test")["trained_on"] == 0
