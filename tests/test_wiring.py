"""Each method's complete step against an independent computation.

A test runs one step, and checks the images and labels that the student received. It then computes
the loss, the log and the gradients from the student's per-anchor and per-RoI losses. The detector,
the discriminators' layers, test-time augmentation, cropping and mixing are tested elsewhere.
"""

import copy
import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import ops

import train
from faster_rcnn import PADDING, BatchDetections, BatchObjects, Pass, SampledBoxes
from helpers import (
    TINY_SETTINGS,
    make_random_batch,
    make_tiny_detector,
    make_tiny_models,
    make_tiny_settings,
)
from mgdat import INFA, Views, instance_accuracy
from mgdat_kit import baselines, plus
from mgdat_kit.augment import strong_view
from mgdat_kit.methods import make_method
from mgdat_kit.modeling import tta

BATCH_SIZE = 3
SOURCE, TARGET = slice(BATCH_SIZE), slice(BATCH_SIZE, None)
LAMBDA_UNSUP, LAMBDA_DIS, PROGRESS = 0.7, 0.3, 0.1
LOSS_WEIGHTS = {"lambda_unsup": LAMBDA_UNSUP, "lambda_dis": LAMBDA_DIS}
DETECTION_TERMS = ("rpn_cls", "rpn_reg", "roi_cls", "roi_reg")


class Step(NamedTuple):
    loss: torch.Tensor
    log: dict
    images: torch.Tensor  # the student's input
    gt: BatchObjects  # the student's labels and pseudo-labels
    outputs: Pass
    parameters: list  # of the student and the method


@pytest.fixture(scope="module")
def detectors():
    """A student and a different teacher, with scores that vary widely between RoIs."""
    torch.manual_seed(0)
    student, teacher = make_tiny_detector(), make_tiny_detector().requires_grad_(False)
    for detector in (student, teacher):
        features = detector.detect(make_random_batch(4).images).box_features.flatten(0, 1)
        weight = torch.randn(3, features.shape[1])
        weight *= 1.5 / (features @ weight.T).std(0)[:, None]
        detector.head.classifier.load_state_dict(
            {"weight": weight, "bias": -weight @ features.mean(0)}
        )
    return student, teacher


def build_method(student, **overrides):
    settings = make_tiny_settings(TINY_SETTINGS | {"source": "nwpu", "target": "dior"} | overrides)
    return make_method(student, vars(settings)).eval()  # eval disables dropout only


def make_views(image_count=BATCH_SIZE, box_count=3, size=64):
    """The weak and strong views are unrelated images, so that a swap changes the result."""
    weak, strong = (make_random_batch(image_count, box_count, size) for _ in range(2))
    return Views(weak.images, strong.images.float(), weak.truth)


def run_step(method, student, teacher, source, target):
    calls = []
    with student.register_forward_hook(lambda _, inputs, outputs: calls.append((*inputs, outputs))):
        loss, log = method(student, teacher, source, target, torch.tensor(PROGRESS))
    (call,) = calls
    return Step(
        loss,
        log,
        *call,
        train.get_trainable_parameters(student) + train.get_trainable_parameters(method),
    )


def list_objects(objects):
    """Return one (N, 5) tensor of boxes and labels per image, without padding."""
    rows = torch.cat([objects.boxes, objects.labels[..., None]], -1)
    return [image_rows[image_rows[:, 4] != PADDING] for image_rows in rows]


def predict_pseudo_labels(detector, images, threshold):
    detections = detector.detect(images, 0.01)
    labels = detections.labels.where(detections.scores > threshold, PADDING)
    assert 0 < (labels != PADDING).sum() < (detections.labels != PADDING).sum()
    return list_objects(BatchObjects(detections.boxes, labels))


def count_per_image(objects):
    return sum(map(len, objects)) / len(objects)


def compute_detection_terms(outputs, prefix, images, names=DETECTION_TERMS):
    masks = {"rpn": outputs.anchors.valid_mask[images], "roi": outputs.rois.valid_mask[images]}
    return {
        f"{prefix}_{name}": getattr(outputs, name)[images][masks[name[:3]]].mean() for name in names
    }


def reverse_gradient(features, strength=1.0):
    return features.detach() - strength * (features - features.detach())


def predict_domains(discriminator, features, strength=1.0):
    """Return the probabilities of the target domain, for the source and the target images."""
    probabilities = discriminator(reverse_gradient(features, strength)).sigmoid()
    return probabilities[SOURCE], probabilities[TARGET]


def compute_focal_loss(source, target, gamma):
    """With gamma = 0 this is binary cross-entropy."""
    source_loss = -(source**gamma * (1 - source).log()).mean()
    return source_loss - ((1 - target) ** gamma * target.log()).mean()


def compute_accuracy(source, target):
    return ((source < 0.5).float().mean() + (target >= 0.5).float().mean()) / 2


def assert_student_inputs(step, images, objects):
    torch.testing.assert_close(step.images, torch.cat(images))
    torch.testing.assert_close(list_objects(step.gt), objects, rtol=1e-4, atol=1e-3)


def assert_step_matches(step, sup, unsup, dis, statistics):
    """Compare the loss, the log and every gradient with those of the expected terms."""
    loss = sum(sup.values()) + LAMBDA_UNSUP * sum(unsup.values()) + LAMBDA_DIS * sum(dis.values())
    expected_log = sup | unsup | dis | statistics
    torch.testing.assert_close(step.loss, loss)
    torch.testing.assert_close(step.log, {k: torch.as_tensor(v) for k, v in expected_log.items()})
    gradients = torch.autograd.grad(step.loss, step.parameters, retain_graph=True)
    expected_gradients = torch.autograd.grad(loss, step.parameters)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() <= 1e-3 * expected.norm() + 1e-6


@pytest.mark.parametrize("instances", ["detected", "labelled"])
def test_mgdat_step(detectors, instances):
    student, teacher = detectors
    method = build_method(student, threshold=0.5, instances=instances, **LOSS_WEIGHTS)
    source, target = make_views(), make_views(box_count=0)
    step = run_step(method, student, teacher, source, target)

    pseudo_labels = predict_pseudo_labels(teacher, target.weak, 0.5)
    objects = list_objects(source.truth) + pseudo_labels
    assert_student_inputs(step, [source.strong, target.strong], objects)

    f1, f2, f_img = step.outputs.maps
    rois = step.outputs.rois
    instance_mask = rois.positive_mask
    if instances == "detected":  # the top quarter by foreground probability, if above 0.5
        foreground = step.outputs.logits.softmax(-1)[..., :-1].sum(-1) * rois.valid_mask
        ranks = foreground.argsort(descending=True).argsort()
        instance_mask = (ranks < TINY_SETTINGS["rois"] // 4) & (foreground > 0.5)
    cells = ops.roi_align(reverse_gradient(f_img), list(rois.boxes), 7, 1 / 16, 2, aligned=True)
    cells = cells.permute(0, 2, 3, 1).unflatten(0, instance_mask.shape)
    cell_probabilities = method.infa.d_ins(cells).sigmoid()
    instance_probabilities = [
        cell_probabilities[domain][instance_mask[domain]] for domain in (SOURCE, TARGET)
    ]
    f1_probabilities = predict_domains(method.pfa.d_pix_1, f1)
    f2_probabilities = predict_domains(method.pfa.d_pix_2, f2)
    image_probabilities = predict_domains(method.imfa.d_img, f_img)
    assert_step_matches(
        step,
        sup=compute_detection_terms(step.outputs, "sup", SOURCE),
        unsup=compute_detection_terms(step.outputs, "unsup", TARGET),
        dis={
            "dis_pix": compute_focal_loss(*f1_probabilities, 0)
            + compute_focal_loss(*f2_probabilities, 0),
            "dis_img": compute_focal_loss(*image_probabilities, 5),
            "dis_ins": compute_focal_loss(*instance_probabilities, 0),
        },
        statistics={
            "pseudo_labels": count_per_image(pseudo_labels),
            "accuracy_pix_1": compute_accuracy(*f1_probabilities),
            "accuracy_pix_2": compute_accuracy(*f2_probabilities),
            "accuracy_img": compute_accuracy(*image_probabilities),
            "accuracy_ins": compute_accuracy(*instance_probabilities),
        },
    )


def select_plus_candidates(probabilities, boxes, class_prior):
    """Return one image's boxes, labels and scores after class-agnostic NMS."""
    foreground = probabilities.sum(1)
    posterior, labels = F.normalize(probabilities * class_prior, p=1).max(1)
    boxes = boxes[range(len(boxes)), labels]
    kept = ops.nms(boxes, foreground, 0.3)
    return boxes[kept], labels[kept], (foreground * posterior)[kept]


def drop_ignored_negatives(samples, ignored_boxes):
    valid_mask = samples.valid_mask.clone()
    for index, boxes in enumerate(ignored_boxes, BATCH_SIZE):
        overlaps = (ops.box_iou(samples.boxes[index], boxes) > 0.3).any(1)
        valid_mask[index, overlaps & ~samples.positive_mask[index]] = False
    assert valid_mask.sum() < samples.valid_mask.sum()
    return samples._replace(valid_mask=valid_mask)


def test_plus_step(detectors):
    student, teacher = detectors
    teacher = copy.deepcopy(teacher)
    teacher.test_proposals = (100, 400)  # more than survive NMS, so that there is padding
    method = build_method(student, recipe="plus", threshold=0.9, lambda_unsup=LAMBDA_UNSUP)
    weight_sums, score_sums = torch.tensor([2.0, 1.0]), torch.tensor([1.2, 0.5])
    method.load_state_dict({"weights": weight_sums, "scores": score_sums})
    source, target = make_views(), make_views(image_count=2, box_count=0, size=128)
    torch.manual_seed(1)
    step = run_step(method, student, teacher, source, target)

    augmented = tta.extract_view_features(teacher, target.weak, (1, 2))
    rois, valid_mask = tta.propose_from_views(teacher, augmented)
    probabilities, boxes = tta.classify_from_views(teacher, augmented, rois)
    assert not valid_mask.all()
    weight_sums = 0.99 * weight_sums + 0.01 * (probabilities[valid_mask] ** 4).sum(0)
    score_sums = 0.99 * score_sums + 0.01 * (probabilities[valid_mask] ** 5).sum(0)
    torch.testing.assert_close(method.state_dict(), {"weights": weight_sums, "scores": score_sums})
    threshold = 0.95 * score_sums.sum() / weight_sums.sum()

    # Zoom into the unit box with the step's seed, to get each window's offset and scale.
    image_indices = [0, 1, 0]
    torch.manual_seed(1)
    unit_box = torch.tensor([0.0, 0, 1, 1]).expand(BATCH_SIZE, 1, 4)
    windows, unit_boxes = plus.random_resized_crop(
        target.strong[image_indices], unit_box.double(), 64
    )
    pseudo_labels, ignored_boxes = [], []
    for index, (x1, y1, x2, _) in zip(image_indices, unit_boxes[:, 0].tolist(), strict=True):
        valid = valid_mask[index]
        candidates, labels, scores = select_plus_candidates(
            probabilities[index, valid], boxes[index, valid], score_sums
        )
        candidates = candidates * (x2 - x1) + torch.tensor([x1, y1, x1, y1])
        clipped = candidates.clamp(0, 64)
        confident = (scores > threshold) & (ops.box_area(clipped) >= 0.4 * ops.box_area(candidates))
        pseudo_labels.append(torch.column_stack([clipped, labels])[confident])
        ignored_boxes.append(clipped[(scores > 0.45 * threshold) & ~confident])
    assert count_per_image(pseudo_labels) > 0
    objects = list_objects(source.truth) + pseudo_labels
    assert_student_inputs(step, [source.strong, windows], objects)

    outputs = step.outputs._replace(
        anchors=drop_ignored_negatives(step.outputs.anchors, ignored_boxes),
        rois=drop_ignored_negatives(step.outputs.rois, ignored_boxes),
    )
    assert_step_matches(
        step,
        sup=compute_detection_terms(outputs, "sup", SOURCE),
        unsup=compute_detection_terms(outputs, "unsup", TARGET),
        dis={},
        statistics={"pseudo_labels": count_per_image(pseudo_labels), "threshold": threshold},
    )


def test_da_faster_step(detectors):
    student, teacher = detectors
    method = build_method(student, method="da-faster", lambda_dis=LAMBDA_DIS)
    source, target = make_views(), make_views(box_count=0)
    student = copy.deepcopy(student)
    student.proposals = (100, 14)  # fewer than the RoIs per image, so that there is padding
    step = run_step(method, student, teacher, source, target)

    objects = list_objects(source.truth) + [torch.zeros(0, 5)] * BATCH_SIZE
    assert_student_inputs(step, [source.strong, target.strong], objects)

    f_img, box_features = step.outputs.maps[2], step.outputs.box_features
    valid_mask = step.outputs.rois.valid_mask
    assert not valid_mask.all()
    cell_probabilities = predict_domains(method.d_img, f_img, strength=0.1)
    source_rois, target_rois = predict_domains(method.d_ins, box_features, strength=0.1)
    roi_probabilities = source_rois[valid_mask[SOURCE]], target_rois[valid_mask[TARGET]]
    image_means = method.d_img(f_img).sigmoid().mean((1, 2, 3))
    differences = method.d_ins(box_features).sigmoid() - image_means[:, None]
    # The reversed gradients are too small to show in the total, so compare them separately.
    for name, probabilities in {
        "dis_img": cell_probabilities,
        "dis_ins": roi_probabilities,
    }.items():
        (actual,), (expected,) = (
            torch.autograd.grad(loss, f_img, retain_graph=True)
            for loss in (step.log[name], compute_focal_loss(*probabilities, 0))
        )
        assert (actual - expected).norm() < 1e-3 * expected.norm()
    assert_step_matches(
        step,
        sup=compute_detection_terms(step.outputs, "sup", SOURCE),
        unsup={},
        dis={
            "dis_img": compute_focal_loss(*cell_probabilities, 0),
            "dis_ins": compute_focal_loss(*roi_probabilities, 0),
            "dis_consistency": 0.1 * differences[valid_mask].abs().mean(),
        },
        statistics={
            "accuracy_img": compute_accuracy(*cell_probabilities),
            "accuracy_ins": compute_accuracy(*roi_probabilities),
        },
    )


def test_adaptive_teacher_step(detectors):
    student, teacher = detectors
    method = build_method(student, method="adaptive-teacher", threshold=0.5, **LOSS_WEIGHTS)
    source, target = make_views(), make_views(box_count=0)
    step = run_step(method, student, teacher, source, target)

    pseudo_labels = predict_pseudo_labels(teacher, target.weak, 0.5)
    objects = 2 * list_objects(source.truth) + pseudo_labels
    assert_student_inputs(step, [source.weak, source.strong, target.strong], objects)

    weak_features = student.backbone(torch.cat([source.weak, target.weak]))[2]
    cell_probabilities = predict_domains(method.d_img, weak_features)
    target_images = slice(2 * BATCH_SIZE, None)
    assert_step_matches(
        step,
        sup=compute_detection_terms(step.outputs, "sup", slice(2 * BATCH_SIZE)),
        unsup=compute_detection_terms(step.outputs, "unsup", target_images, ["rpn_cls", "roi_cls"]),
        dis={"dis_img": compute_focal_loss(*cell_probabilities, 0)},
        statistics={
            "pseudo_labels": count_per_image(pseudo_labels),
            "accuracy_img": compute_accuracy(*cell_probabilities),
        },
    )


def refine_low_rank(refiner, f1):
    """Six multiplicative updates of non-negative matrix factorization; the last has a gradient."""
    pooled = F.adaptive_avg_pool2d(f1, 12)  # 150 / 800 of the 64 px crop
    matrix = refiner.before(pooled).relu().flatten(2)
    bases, codes = refiner.bases, refiner.codes
    for data in [matrix.detach()] * 5 + [matrix]:
        codes = codes * (bases.mT @ data) / (bases.mT @ bases @ codes + 1e-6)
        bases = bases * (data @ codes.mT) / (bases @ (codes @ codes.mT) + 1e-6)
    return (pooled + refiner.after((bases @ codes).view_as(pooled))).relu()


def test_rfa_net_step(detectors):
    student, teacher = detectors
    # The frozen labeller copies the detector that the method is built from.
    method = build_method(teacher, method="rfa-net", threshold=0.5, **LOSS_WEIGHTS)
    source, target = make_views(), make_views(box_count=0)
    step = run_step(method, student, None, source, target)

    pseudo_labels = predict_pseudo_labels(teacher, target.weak, 0.5)
    objects = list_objects(source.truth) + pseudo_labels
    assert_student_inputs(step, [source.strong, target.strong], objects)

    f1, _, f_img = step.outputs.maps
    refined_source = refine_low_rank(method.refiners[0], f1[SOURCE])
    refined_target = refine_low_rank(method.refiners[1], f1[TARGET])
    pixel_probabilities = predict_domains(
        method.d_local, torch.cat([refined_source, refined_target])
    )
    image_probabilities = predict_domains(method.d_global, f_img)
    assert_step_matches(
        step,
        sup=compute_detection_terms(step.outputs, "sup", SOURCE),
        unsup=compute_detection_terms(step.outputs, "unsup", TARGET, ["rpn_cls", "rpn_reg"]),
        dis={
            "dis_pix": (
                (pixel_probabilities[0] ** 2).mean() + ((1 - pixel_probabilities[1]) ** 2).mean()
            )
            / 4,
            "dis_img": compute_focal_loss(*image_probabilities, 5) / 2,
        },
        statistics={
            "pseudo_labels": count_per_image(pseudo_labels),
            "accuracy_pix_1": compute_accuracy(*pixel_probabilities),
            "accuracy_img": compute_accuracy(*image_probabilities),
        },
    )


def test_confmix_step(detectors):
    student, teacher = detectors
    method = build_method(student, method="confmix", threshold=0.3, lambda_unsup=LAMBDA_UNSUP)
    source, target = make_views(), make_views(box_count=0)
    step = run_step(method, student, teacher, source, target)

    delta = math.tanh(2.5 * PROGRESS)
    rescored = []
    for images in (source.weak, target.weak):
        detections = student.detect(images, 0.3)
        uncertainty = method.sigma_head(detections.box_features).detach().mean(-1)
        scores = detections.scores * (1 - delta * uncertainty)
        labels = detections.labels.masked_fill(scores <= 0.3, PADDING)
        rescored.append(detections._replace(scores=scores, labels=labels))
    mixed_images, mixed_objects = baselines.mix_quadrants(source.strong, target.strong, *rescored)
    pseudo_labels = list_objects(mixed_objects)
    objects = list_objects(source.truth) + pseudo_labels
    assert_student_inputs(step, [source.strong, mixed_images], objects)

    scores = torch.cat([detections.scores for detections in rescored], 1)
    mix_weight = (scores[mixed_objects.labels != PADDING] > 0.5).float().mean()
    assert 0 < mix_weight < 1
    outputs, positive_mask = step.outputs, step.outputs.rois.positive_mask[SOURCE]
    sigmas = method.sigma_head(outputs.box_features[SOURCE][positive_mask]).clamp(min=0.05)
    errors = outputs.delta_errors[SOURCE][positive_mask].detach()
    log_likelihood = torch.distributions.Normal(0, sigmas).log_prob(errors).mean(1).sum()
    sigma_loss = -log_likelihood / outputs.rois.valid_mask[SOURCE].sum()
    unsup = compute_detection_terms(outputs, "unsup", TARGET)
    assert_step_matches(
        step,
        sup=compute_detection_terms(outputs, "sup", SOURCE) | {"sup_sigma": sigma_loss},
        unsup={name: mix_weight * term for name, term in unsup.items()},
        dis={},
        statistics={"pseudo_labels": count_per_image(pseudo_labels), "mix_weight": mix_weight},
    )


# ------------------------------------------------- boundary cases that random inputs do not reach


def test_infa_instances_need_a_foreground_probability_above_one_half():
    foreground = torch.tensor([[0.55, 0.45] + [0.1] * 6])
    logits = torch.stack([foreground, 1 - foreground], -1).log()
    rois = SampledBoxes(torch.zeros(1, 8, 4), foreground > 1, foreground > 0)
    outputs = Pass(**dict.fromkeys(Pass._fields) | {"rois": rois, "logits": logits})
    assert INFA(4).instances_of(outputs)[1].tolist() == [[True, False]]


def test_instance_accuracy_averages_each_domain_over_its_own_instances():
    source, target = torch.tensor([[[[-1.0], [1], [1], [1]]], [[[-1.0], [1], [1], [1]]]])
    source_mask, target_mask, empty_mask = torch.tensor(
        [[[1, 1, 0, 0]], [[1, 1, 1, 1]], [[0, 0, 0, 0]]], dtype=torch.bool
    )
    assert instance_accuracy(source, target, source_mask, target_mask) == (1 / 2 + 3 / 4) / 2
    assert instance_accuracy(source, target, source_mask, empty_mask) == 0.5


def test_random_resized_crop_aligns_pixel_centres_with_box_coordinates():
    x_coordinates = (torch.arange(128) + 0.5).expand(4, 3, 128, 128)
    windows, boxes = plus.random_resized_crop(
        x_coordinates, torch.tensor([[[0.0, 0, 128, 128]]] * 4), 64
    )
    x1, x2 = boxes[:, 0, 0], boxes[:, 0, 2]
    torch.testing.assert_close(windows[:, 0, 32, 32], 128 * (32.5 - x1) / (x2 - x1))


def test_plus_sorts_candidates_by_descending_score_for_nms(detectors, monkeypatch):
    """NMS on a GPU requires that order. On a CPU, torchvision sorts again and hides a fault."""
    nms_scores = []

    def record_scores(boxes, scores, *_):
        nms_scores.append(scores.tolist())
        return torch.arange(3)[None]

    monkeypatch.setattr(plus, "nms", record_scores)
    probabilities = torch.tensor([[[0.25, 0.25], [0.0, 0.75], [0.25, 0.0]]])
    build_method(detectors[0], recipe="plus").apply_class_agnostic_nms(
        probabilities, torch.zeros(1, 3, 2, 4)
    )
    assert nms_scores == [[[0.75, 0.5, 0.25]]]


def test_confmix_clamps_sigma():
    errors, sigmas, mask = torch.zeros(1, 1, 4), torch.full((1, 1, 4), 0.01), torch.tensor([[True]])
    expected = math.log(0.05 * math.sqrt(2 * math.pi))
    assert baselines.gaussian_nll_loss(errors, sigmas, mask, mask).item() == pytest.approx(expected)


@pytest.mark.parametrize("quadrant", range(4))
def test_confmix_can_select_each_quadrant(quadrant):
    corners = torch.tensor([[[0.0, 0], [40, 0], [0, 40], [40, 40]]])
    boxes, labels = torch.cat([corners, corners + 10], -1), torch.zeros(1, 4, dtype=torch.long)
    detections = BatchDetections(boxes, labels, 0.5 + 0.25 * torch.eye(4)[[quadrant]], None)
    assert baselines.find_most_confident_quadrant(detections, 32) == quadrant


def test_strong_view_erasures_and_sensor_noise_follow_their_arguments():
    images = torch.full((32, 3, 32, 32), 100)

    def is_uniform(strong):
        return strong.std((2, 3)).max() < 0.01

    assert is_uniform(strong_view(images, random_erasing=False, sensor_augmentation=False))
    assert not is_uniform(strong_view(images, random_erasing=True, sensor_augmentation=False))
    assert not is_uniform(strong_view(images, random_erasing=False, sensor_augmentation=True))


def test_strong_view_stays_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert strong_view(make_random_batch().images, random_erasing=False).dtype == torch.float32


# ------------------------------------------------------------------------------------- train.py


class RecordingMethod(nn.Module):
    """Records its arguments. Its loss has a gradient of 12 for one student bias and 16 for its
    own parameter, so the gradient norm is 20."""

    def __init__(self):
        super().__init__()
        self.parameter = nn.Parameter(torch.zeros(()))

    def forward(self, student, teacher, source, target, progress):
        self.arguments = student, teacher, source, target, progress.item()
        return 12 * student.head.classifier.bias[0] + 16 * self.parameter, {"term": progress}


@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_strong_view_changes_its_input_and_reaches_the_method(recipe):
    models = make_tiny_models(
        recipe=recipe, random_erasing=recipe == "paper", weak_source_probability=0
    )
    models.method = RecordingMethod()
    batches = make_random_batch(4), make_random_batch(4, box_count=0)
    torch.manual_seed(1)
    models(*batches, torch.tensor(0.25))

    student, teacher, *domain_views, progress = models.method.arguments
    assert (student, teacher, progress) == (models.student, models.teacher, 0.25)
    torch.manual_seed(1)
    for actual, batch in zip(domain_views, batches, strict=True):
        strong = strong_view(
            batch.images, random_erasing=recipe == "paper", sensor_augmentation=recipe == "plus"
        )
        assert (strong - batch.images).abs().mean() > 5
        torch.testing.assert_close(actual, Views(batch.images, strong, batch.truth))


def test_half_of_the_source_images_and_no_target_image_keep_the_weak_view():
    models = make_tiny_models(random_erasing=True)  # Almost no strong view equals its input.
    models.method = RecordingMethod()
    models(make_random_batch(100), make_random_batch(100, box_count=0), torch.tensor(0.0))
    source, target = models.method.arguments[2:4]
    source_count, target_count = (
        ((views.strong - views.weak).abs().amax((1, 2, 3)) < 0.01).sum().item()
        for views in (source, target)
    )
    assert 35 < source_count < 65 and target_count < 5


@pytest.mark.parametrize("overrides", [{}, {"strong_burn_up": False}, {"strong": False}])
def test_burn_up_step(overrides):
    models, batch = make_tiny_models(**overrides), make_random_batch(4)
    torch.manual_seed(1)
    loss, log = models(batch, None, torch.tensor(0.0))

    torch.manual_seed(1)
    images = batch.images
    if models.settings.strong_burn_up:
        strong = strong_view(images, random_erasing=False) if models.settings.strong else images
        is_strong = torch.rand(4, 1, 1, 1) < 0.5
        images = torch.where(is_strong, strong, images)
    expected = compute_detection_terms(models.student(images, batch.truth), "sup", slice(None))
    torch.testing.assert_close(log, expected)
    torch.testing.assert_close(loss, sum(expected.values()))


def test_update_clips_the_gradient_steps_the_optimizer_and_averages_the_teacher():
    models = make_tiny_models(
        iterations=13, burn_up=3, warm_up=10, lr=0.2, discriminator_lr=3, ema=0.75
    )
    models.method = RecordingMethod()
    update = train.make_update(models, train.make_optimizer(models))
    models.method.parameter.grad = torch.tensor(100.0)  # a stale gradient must be discarded
    source, target = make_random_batch(), make_random_batch(box_count=0)
    metrics = update(5, source, target)

    assert metrics == pytest.approx({"loss": 0, "term": 0.1, "gradient_norm": 20, "lr": 0.1})
    _, _, source_views, target_views, progress = models.method.arguments
    assert source_views.weak.equal(source.images) and target_views.weak.equal(target.images)
    assert progress == pytest.approx(0.1)  # 1 of 10 adaptation steps is done
    # The parameters start at 0, and clipping to a norm of 10 halves the gradients.
    assert models.student.head.classifier.bias[0].item() == pytest.approx(-0.1 * 6)
    assert models.method.parameter.item() == pytest.approx(-0.3 * 8)
    assert models.teacher.head.classifier.bias[0].item() == pytest.approx(0.25 * -0.6)


def test_last_burn_up_update_is_seeded_and_copies_the_student_to_the_teacher():
    models, batch = make_tiny_models(burn_up=3), make_random_batch()
    initial_state = copy.deepcopy(models.state_dict())
    losses = []
    for global_seed in (1, 2):
        models.load_state_dict(initial_state)
        torch.manual_seed(global_seed)
        update = train.make_update(models, train.make_optimizer(models))
        losses.append(update(3, batch, None)["loss"])
    assert losses[0] == losses[1]
    assert models.student.head.classifier.bias.any()  # it starts at 0
    torch.testing.assert_close(models.teacher.state_dict(), models.student.state_dict())
