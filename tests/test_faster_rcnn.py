"""The detector, with torchvision as the independent reference."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision import models, ops
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.transforms.functional import normalize

import faster_rcnn as rcnn
from faster_rcnn import PADDING, BatchObjects
from helpers import make_random_batch, make_tiny_detector
from mgdat_kit.modeling.weight_folding import optimize_for_inference


def make_random_boxes(*shape, span=100.0, offset=0.0):
    corner = torch.rand(*shape, 2) * span + offset
    return torch.cat([corner, corner + 1 + torch.rand(*shape, 2) * span / 2], -1)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_backbone_features_equal_torchvisions(name):
    reference = models.get_model(name).eval()
    for key, value in reference.state_dict().items():
        if value.dim() == 1:  # Batch norm must not be the identity.
            value.uniform_(*(0.4, 0.9) if key.endswith(("weight", "var")) else (-0.2, 0.2))
    images = torch.randint(256, (2, 3, 70, 90))
    x = normalize(images / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    x = reference.maxpool(reference.relu(reference.bn1(reference.conv1(x))))
    layers = reference.layer1, reference.layer2, reference.layer3
    maps = rcnn.Backbone(name, reference.state_dict())(images)
    for actual, layer in zip(maps, layers, strict=True):
        x = layer(x)
        assert_close(actual, x, rtol=1e-3, atol=1e-4 * x.max().item())


def test_weights_load_strictly():
    weights = dict(models.resnet18().state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected.*extra"):
        rcnn.Backbone("resnet18", weights | {"layer1.extra": torch.zeros(1)})
    del weights["layer2.0.bn1.running_var"]
    with pytest.raises(RuntimeError, match=r"Missing.*running_var"):
        rcnn.Backbone("resnet18", weights)


@pytest.mark.parametrize(
    ("weights", "coder_weights"),
    [(rcnn.RPN_BOX_WEIGHTS, (1, 1, 1, 1)), (rcnn.HEAD_BOX_WEIGHTS, (10, 10, 5, 5))],
)
def test_box_coding_equals_torchvisions(weights, coder_weights):
    boxes = make_random_boxes(50)
    references = make_random_boxes(50)
    deltas = torch.randn(50, 4) * 20
    coder = BoxCoder(coder_weights)
    assert_close(
        rcnn.encode_boxes(boxes, references, weights),
        coder.encode_single(boxes, references),
        atol=1e-4,
        rtol=1e-4,
    )
    assert_close(
        rcnn.decode_boxes(deltas, references, weights),
        coder.decode_single(deltas, references),
        atol=1e-3,
        rtol=1e-4,
    )


def test_roi_align_equals_torchvisions_forward_and_backward():
    features = torch.randn(2, 5, 6, 9, requires_grad=True)
    rois = make_random_boxes(2, 60, span=220, offset=-60)  # many cross the 144 x 96 image's border
    actual = rcnn.roi_align(features, rois).flatten(0, 1).permute(0, 3, 1, 2)
    expected = ops.roi_align(features, list(rois), 7, 1 / 16, sampling_ratio=2, aligned=True)
    assert_close(actual, expected, atol=1e-5, rtol=0)
    weights = torch.randn_like(expected)
    gradient = torch.autograd.grad(actual, features, weights)
    assert_close(gradient, torch.autograd.grad(expected, features, weights), atol=1e-4, rtol=0)


def test_roi_align_gradient_accumulates_in_float32():
    features = torch.ones(1, 8, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    rcnn.roi_align(features, torch.tensor([0.0, 0, 16, 16]).expand(1, 128, 4)).sum().backward()
    assert features.grad.flatten().tolist() == pytest.approx([128 * 49] * 8, rel=0.01)


@pytest.mark.parametrize(
    ("box_count", "top_n"), [(0, 5), (30, 100), (3000, 50), (9000, 700), (9000, 9000)]
)
def test_nms_with_early_stopping_equals_full_nms(box_count, top_n):
    boxes = make_random_boxes(2, box_count + 3)
    scores = torch.rand(2, box_count + 3).sort(descending=True).values
    scores[:, box_count:] = -torch.inf
    for image, kept in enumerate(rcnn.nms(boxes, scores, 0.3, top_n).tolist()):
        expected = ops.nms(boxes[image, :box_count], scores[image, :box_count], 0.3).tolist()
        expected = expected[:top_n]
        assert kept == expected + [PADDING] * (top_n - len(expected))


def test_matching_equals_torchvisions():
    boxes, gt_boxes = make_random_boxes(500), make_random_boxes(1, 600)
    labels = torch.zeros(1, 600, dtype=int).masked_fill(torch.arange(600) >= 300, PADDING)
    gt = BatchObjects(gt_boxes, labels)
    iou, matched_indices, low_quality_matches = rcnn.Matcher()(boxes, gt)
    reference = Matcher(0.7, 0.3, allow_low_quality_matches=True)
    expected = reference(ops.box_iou(gt_boxes[0, :300], boxes))
    actual = torch.where(
        (iou >= 0.7) | low_quality_matches, matched_indices, torch.where(iou < 0.3, -1, -2)
    )
    assert actual[0].tolist() == expected.tolist()


def test_subsample_labels_respects_sample_count_and_max_positives():
    columns = torch.arange(100)
    positive = columns < torch.tensor([[50], [2], [50]])
    negative = columns >= torch.tensor([[60], [60], [97]])
    indices, sampled_positives, valid_mask = rcnn.subsample_labels(
        positive, negative, 16, max_positives=4
    )
    assert sampled_positives.sum(1).tolist() == [4, 2, 4]
    assert valid_mask.sum(1).tolist() == [16, 16, 7]
    assert torch.equal(positive.gather(1, indices) & valid_mask, sampled_positives)
    assert torch.equal(negative.gather(1, indices) & valid_mask, valid_mask & ~sampled_positives)
    assert sampled_positives[:, :2].all()


def test_rpn_at_sampled_anchors_equals_the_dense_convolution():
    rpn, features = rcnn.RPN(8, [16, 32]), torch.randn(2, 8, 4, 5, requires_grad=True)
    indices = torch.stack([torch.randperm(4 * 5 * 6) for _ in range(2)])
    dense = rcnn.gather_rows(rpn.predict(features), indices)
    sparse, weights = rpn.predict_at_anchors(features, indices), torch.randn_like(dense)
    assert_close(sparse, dense)
    inputs = features, rpn.conv.weight
    gradients = torch.autograd.grad(sparse, inputs, weights)
    assert_close(gradients, torch.autograd.grad(dense, inputs, weights))


def test_anchors_are_ordered_by_row_column_and_shape():
    anchors = rcnn.RPN(1, [32]).generate_anchors(torch.zeros(1, 1, 2, 3)).view(2, 3, 3, 4)
    assert anchors[1, 2, 1].tolist() == [32 - 16, 16 - 16, 32 + 16, 16 + 16]
    assert anchors[0, 0, 0].tolist() == pytest.approx([-22.627, -11.314, 22.627, 11.314], abs=1e-3)


def test_detections_equal_torchvisions_postprocessing():
    model, images = make_tiny_detector().requires_grad_(False), make_random_batch(1).images
    model.head.classifier.weight *= 100
    model.head.regressor.weight *= 500
    features = model.backbone(images)[-1]
    rois, valid_mask = model.rpn.propose(features, torch.tensor([[64.0, 64]]), 100, 10)
    _, logits, deltas = (x[0] for x in model.head(rcnn.roi_align(features, rois[:, valid_mask[0]])))
    heads = models.detection.roi_heads.RoIHeads(
        None, None, None, 0.5, 0.5, 1, 1, None, 0.05, 0.5, 1000
    )
    # torchvision puts the background first.
    expected = heads.postprocess_detections(
        logits.roll(1, 1), F.pad(deltas.flatten(1), (4, 0)), [rois[valid_mask]], [(64, 64)]
    )
    for detector in (model, optimize_for_inference(model, torch.float32)):
        detections = detector.detect(images)
        rows = detections.labels != PADDING
        assert 3 < rows.sum() < 20
        assert_close(
            [detections.boxes[rows], detections.scores[rows], detections.labels[rows] + 1],
            [x[0] for x in expected],
            atol=1e-3,
            rtol=0,
        )
