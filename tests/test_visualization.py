import numpy as np
from PIL import Image

from helpers import write_georeferenced_raster
from mgdat_kit.inference.detector import Detector
from mgdat_kit.inference.rendering import draw_comparison
from mgdat_kit.structures import Detections, Sample
from mgdat_kit.visualization import draw_detections, draw_overview


def make_detections(*boxes):
    return Detections(np.array(boxes, float), np.zeros(len(boxes), int), np.ones(len(boxes)))


def get_drawn_mask(*boxes):
    """Draw the boxes on a black 500 x 400 image, and return the mask of changed pixels."""
    image = Image.new("RGB", (500, 400))
    pixels = np.asarray(draw_detections(image, make_detections(*boxes), ["Самолёт\nA"]))
    assert pixels[400:].any()  # The legend.
    return pixels[:400].any(2)


def test_small_box_has_an_outline_and_no_caption():
    expected = np.zeros((400, 500), bool)
    expected[99:107, 199:207] = True
    expected[100:106, 200:206] = False
    assert (get_drawn_mask((200, 100, 206, 106)) == expected).all()


def test_caption_is_omitted_where_it_would_overlap_a_box():
    large_box, box_under_caption = (100, 100, 200, 200), (120, 85, 126, 91)
    assert get_drawn_mask(large_box)[85:91, 120:126].any()
    assert not get_drawn_mask(large_box, box_under_caption)[85:91, 120:126].any()


def test_overview_has_square_pixels_on_the_ground(tmp_path):
    # At latitude 75.5 a pixel is 4x as tall as wide, so 80 x 64 px become 40 x 128, upsampled 3x.
    path = write_georeferenced_raster(tmp_path / "a.tif", "EPSG:4326", 10, 75.5, 1e-5)
    overview = draw_overview(Sample("a", path, path), make_detections((40, 32, 60, 48)), ["ship"])
    assert overview.width == 120
    assert overview.getpixel((59, 240)) == overview.getpixel((90, 240)) == (255, 255, 0)


def test_comparison_shows_the_densest_window_for_both_models(pinned_run, tmp_path):
    scene = Image.new("RGB", (2000, 1000))
    scene.paste("red", (1510, 710, 1520, 720))
    scene.save(tmp_path / "scene.png")
    detector = Detector(pinned_run)
    detections_by_title = {
        "before": Detections.concatenate([]),
        "after": make_detections((10, 10, 20, 20), (1500, 700, 1530, 730), (1505, 705, 1525, 725)),
    }
    sample = detector.make_sample(tmp_path / "scene.png")
    before, after = draw_comparison(detector.trained_model, sample, detections_by_title)
    # The window is 96 px around (1515, 715), upsampled 4x.
    assert before.getpixel((192, 192)) == after.getpixel((192, 192)) == (255, 0, 0)
    assert before.getpixel((192, 131)) == (0, 0, 0)
    assert after.getpixel((192, 131)) == (255, 255, 0)
