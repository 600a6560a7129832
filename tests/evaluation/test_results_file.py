import json
import re

import numpy as np
import pytest

import evaluate
from helpers import CLASS_NAMES, generate_scenes, write_dataset
from mgdat_kit.utils.errors import InputError


def make_perfect_results(class_names=CLASS_NAMES):
    """Return COCO results with every object of scene2 to scene5: 3 of the 5 of each class."""
    images, rows = [], []
    for image_id, (name, _, objects) in enumerate(list(generate_scenes())[2:]):
        images.append({"id": image_id, "file_name": f"{name}.png", "width": 80, "height": 64})
        for label, x1, y1, x2, y2 in objects:
            box = [x1, y1, x2 - x1, y2 - y1]
            rows.append({"image_id": image_id, "category_id": label, "bbox": box, "score": 0.9})
    categories = [{"id": label, "name": name} for label, name in enumerate(class_names)]
    return {"images": images, "categories": categories, "annotations": rows}


@pytest.fixture
def evaluate_results(tmp_path, capsys):
    """A function that writes a results file and returns what evaluate.py prints for it."""

    def run_command(content, dataset_path, *flags):
        results_path = tmp_path / "results.json"
        results_path.write_text(json.dumps(content))
        capsys.readouterr()
        evaluate.main(
            ["--detections", str(results_path), "--data", str(dataset_path), "--json", *flags]
        )
        return json.loads(capsys.readouterr().out)

    return run_command


def test_matches_images_by_stem_and_classes_by_name(evaluate_results, tmp_path):
    coco = make_perfect_results(["plane", "Storage Tank"])
    coco["categories"].reverse()
    for image in coco["images"]:
        image["file_name"] = f"other/{image['file_name'].upper().replace('.PNG', '.tif')}"
    dataset_path = write_dataset(tmp_path / "dataset")
    results = evaluate_results(coco, dataset_path, "--class-map", "plane=airplane")
    assert results["AP"] == pytest.approx({"storage-tank": 60, "airplane": 60})
    assert results["images_missed"] == ["scene0", "scene1"]


@pytest.mark.parametrize("label_format", ["yolo", "voc", "coco"])
def test_objects_of_corrupt_and_deleted_images_are_false_negatives(
    evaluate_results, tmp_path, label_format
):
    dataset_path = write_dataset(tmp_path / "dataset", label_format)
    next(tmp_path.glob("dataset/*/scene0.png")).write_bytes(b"not an image")
    next(tmp_path.glob("dataset/*/scene1.png")).unlink()
    results = evaluate_results(make_perfect_results(), dataset_path)
    assert sorted(results["images_missed"]) == ["scene0", "scene1"]
    assert results["mAP"] == pytest.approx(60)


def test_excludes_images_without_label_file(evaluate_results, tmp_path):
    dataset_path = write_dataset(tmp_path / "dataset")
    for index in range(4):
        (dataset_path / f"labels/scene{index}.txt").unlink()
    results = evaluate_results(make_perfect_results(), dataset_path)
    assert (results["images"], results["accounts"]["unlabelled"], results["mAP"]) == (2, 4, 100)


def test_results_list_uses_ids_of_coco_labels(evaluate_results, tmp_path):
    labels_path = write_dataset(tmp_path / "dataset", "coco")
    rows = [row | {"score": 0.9} for row in json.loads(labels_path.read_text())["annotations"][2:]]
    results = evaluate_results(rows, labels_path)
    assert results["mAP"] == pytest.approx(80)
    assert results["images_missed"] == []
    with pytest.raises(InputError, match="pass the COCO file"):
        evaluate_results(rows, write_dataset(tmp_path / "yolo"))


def test_directories_disambiguate_equal_stems_across_splits(evaluate_results, tmp_path):
    dataset_path = tmp_path / "dataset"
    for split in ("train", "val", "test"):
        write_dataset(dataset_path / split, "voc")
    coco = make_perfect_results()
    with pytest.raises(InputError, match=r"scene2\.png matches several images"):
        evaluate_results(coco, dataset_path, "--split", "all")

    for image, split in zip(coco["images"], ["val", "test", "val", "val"], strict=True):
        image["file_name"] = f"C:\\{split}\\JPEGImages\\{image['file_name']}"
    assert evaluate_results(coco, dataset_path, "--split", "test")["mAP"] == pytest.approx(20)
    assert evaluate_results(coco, dataset_path, "--split", "val")["mAP"] == pytest.approx(40)


def test_rejects_detections_without_scores(evaluate_results, tmp_path):
    labels_path = write_dataset(tmp_path / "dataset", "coco")
    with pytest.raises(InputError, match=r"results.json.*'score' is missing"):
        evaluate_results(json.loads(labels_path.read_text()), labels_path)


def test_rejects_non_finite_score(evaluate_results, tmp_path):
    coco = make_perfect_results()
    coco["annotations"][0]["score"] = np.nan
    with pytest.raises(InputError, match="not a finite number"):
        evaluate_results(coco, write_dataset(tmp_path / "dataset"))


def test_rejects_class_map_with_unknown_class(evaluate_results, tmp_path):
    dataset_path = write_dataset(tmp_path / "dataset")
    with pytest.raises(InputError, match="--class-map boat=ship"):
        evaluate_results(make_perfect_results(), dataset_path, "--class-map", "boat=ship")


def test_file_name_of_results_list_overrides_image_id(evaluate_results, tmp_path):
    labels_path = write_dataset(tmp_path / "dataset", "coco")
    rows = [
        row
        | {
            "score": 0.9,
            "image_id": 4 - row["image_id"],
            "file_name": f"scene{row['image_id']}.png",
        }
        for row in json.loads(labels_path.read_text())["annotations"]
    ]
    results = evaluate_results(rows, labels_path)
    assert results["mAP"] == 100
    assert results["images_missed"] == []  # scene5 has no detections, and so no row.

    del rows[0]["file_name"]
    with pytest.raises(InputError, match="'file_name' is missing"):
        evaluate_results(rows, labels_path)


def test_rejects_undefined_image_id(evaluate_results, tmp_path):
    rows = [{"image_id": "scene0", "category_id": 0, "bbox": [0, 0, 9, 9], "score": 0.9}]
    with pytest.raises(InputError, match="image_id scene0 is not defined"):
        evaluate_results(rows, write_dataset(tmp_path / "dataset", "coco"))


def test_rescales_detections_from_stated_image_size(evaluate_results, tmp_path):
    dataset_path = write_dataset(tmp_path / "dataset")
    coco = make_perfect_results()
    for image in coco["images"]:
        image |= {"width": 240, "height": 192}
    for row in coco["annotations"]:
        row["bbox"] = [3 * value for value in row["bbox"]]
    assert evaluate_results(coco, dataset_path)["mAP"] == pytest.approx(60)

    coco["images"][0]["height"] = 240
    with pytest.raises(InputError, match=r"scene2.png are for size \(240, 240\).*\(80, 64\)"):
        evaluate_results(coco, dataset_path)


def test_reads_crowd_regions_from_coco_labels(evaluate_results, tmp_path):
    labels_path = write_dataset(tmp_path / "dataset", "coco")
    labels = json.loads(labels_path.read_text())
    rows = [row | {"score": 0.5} for row in labels["annotations"]]
    crowd_row = {"image_id": 5, "category_id": 0, "bbox": [0, 0, 60, 60], "iscrowd": 1}
    labels["annotations"].append(crowd_row)
    labels_path.write_text(json.dumps(labels))
    rows += [crowd_row | {"bbox": [x, 5, 10, 10], "score": 0.9} for x in (5, 25, 45)]
    results = evaluate_results(rows, labels_path)
    assert (results["mAP"], results["difficult_boxes"]) == (100, 1)
    assert results["by_class"]["airplane"]["count"] == 5


def test_classes_flag_restricts_the_mean(evaluate_results, tmp_path):
    dataset_path = write_dataset(tmp_path / "dataset")
    coco = make_perfect_results()
    del coco["annotations"][0]  # An airplane.
    assert evaluate_results(coco, dataset_path)["mAP"] == pytest.approx(50)
    results = evaluate_results(coco, dataset_path, "--classes", "Airplane")
    assert (results["mAP"], results["AP"]) == (pytest.approx(40), {"airplane": pytest.approx(40)})
    with pytest.raises(InputError, match="--classes ship"):
        evaluate_results(coco, dataset_path, "--classes", "ship")


def test_thresholds_flag_reads_earlier_results(evaluate_results, tmp_path):
    dataset_path = write_dataset(tmp_path / "dataset")
    coco = make_perfect_results()
    thresholds_path = tmp_path / "thresholds.json"
    thresholds_path.write_text(json.dumps(evaluate_results(coco, dataset_path)))
    coco["annotations"][0]["score"] = 0.8  # An airplane, now below the threshold of 0.9.
    results = evaluate_results(coco, dataset_path, "--thresholds", str(thresholds_path))
    assert [row["count"] for row in results["by_class"].values()] == [3, 2]
    assert re.search(r"airplane +0.900 +2 +5 +60.0%", evaluate.format_results(results))
