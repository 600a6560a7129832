import json

import numpy as np
import pytest

import evaluate
from mgdat_kit.structures import Detections, Sample

CLASS_NAMES = ["ship", "harbor", "bridge"]


def generate_coco_files(seed):
    """Return COCO labels and results with overlapping boxes of all sizes, crowds and score ties.

    Image 0 exceeds the detection limit, the last image has no object, and no bridge is labelled.
    """
    rng = np.random.default_rng(seed)
    annotations, results = [], []
    for image_id, box_count in enumerate([130, 12, 12, 12, 3, 1]):
        for _ in range(box_count):
            side = rng.choice([12, 32, 40, 96, 130])
            box = np.array([*rng.integers(0, 200, 2), side, side])
            row = {
                "image_id": image_id,
                "category_id": int(rng.random() < 0.1 + 0.4 * (image_id > 0)),
            }
            is_crowd = int(rng.random() < 0.03 + 0.1 * (image_id > 0))
            annotations.append(
                row
                | {
                    "id": len(annotations) + 1,
                    "bbox": box.tolist(),
                    "area": int(side**2),
                    "iscrowd": is_crowd,
                }
            )
            for _ in range(rng.integers(4)):
                detected_box = (box + rng.normal(0, 0.08 * side, 4)).round().clip(1)
                results.append(
                    row | {"bbox": detected_box.tolist(), "score": round(rng.random(), 2)}
                )
    for _ in range(30):
        row = {"image_id": int(rng.integers(7)), "category_id": int(rng.integers(3))}
        results.append(row | {"bbox": rng.integers(5, 150, 4).tolist(), "score": rng.random() / 2})
    labels = {
        "info": {},
        "images": [
            {"id": index, "file_name": f"{index}.png", "width": 400, "height": 400}
            for index in range(7)
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(CLASS_NAMES)],
        "annotations": annotations,
    }
    return labels, results


@pytest.mark.parametrize("seed", range(3))
def test_equals_pycocotools(seed, tmp_path):
    coco = pytest.importorskip("pycocotools.coco")
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    labels, rows = generate_coco_files(seed)
    labels_path, results_path = tmp_path / "labels.json", tmp_path / "results.json"
    labels_path.write_text(json.dumps(labels))
    results_path.write_text(json.dumps(rows))

    ground_truth = coco.COCO(labels_path)
    reference = cocoeval.COCOeval(ground_truth, ground_truth.loadRes(rows), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    results = evaluate.evaluate(detections=results_path, data=labels_path, metric="coco")
    means = [results[key] for key in ("mAP", "AP50", "AP75")]
    means += [size_results["mAP"] for size_results in results["by_size"].values()]
    assert min(means) > 1
    assert means == pytest.approx(100 * reference.stats[:6], abs=1e-6)
    expected_aps = 100 * reference.eval["precision"][:, :, :2, 0, -1].mean((0, 1))
    assert results["AP"] == pytest.approx(dict(zip(CLASS_NAMES[:2], expected_aps, strict=True)))


def evaluate_ships(gt_objects, boxes):
    sample = Sample("image", None).with_objects(gt_objects)
    scores = np.linspace(0.9, 0.8, len(boxes))
    detections = Detections(np.array(boxes, float), np.zeros(len(boxes), int), scores)
    return evaluate.score([detections], [sample], ["ship"], "coco")


def test_averages_over_iou_thresholds_and_ignores_difficult_boxes():
    gt_objects = [("ship", (0, 0, 100, 100), False), ("ship", (200, 0, 300, 100), True)]
    results = evaluate_ships(gt_objects, [(200, 0, 300, 100), (0, 0, 100, 72)])
    assert (results["mAP"], results["AP50"], results["AP75"]) == (50, 100, 0)  # IoU 0.72


def test_reports_boxes_beyond_detection_limit():
    boxes = [(20 * index, 0, 20 * index + 10, 10) for index in range(200)]
    results = evaluate_ships([("ship", box, False) for box in boxes], boxes)
    assert results["mAP"] == pytest.approx(100 * 51 / 101)  # Recall ends at 0.5.
    coverage = {"model": "m", "data": "d", "split": "all", "images": 1, "images_in_split": 1}
    report = evaluate.format_results(results | coverage | {"images_missed": []})
    assert "at most 100 detections per image and class" in report
    assert "makes at least 100 boxes false negatives" in report
