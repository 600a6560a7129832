"""Drawing of detections: boxes, captions, a legend, and grids of images."""

import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from faster_rcnn import box_iou
from mgdat_kit.images import read_scaled
from mgdat_kit.structures import Detections, Sample

MAX_VISUALIZATION_SIDE = 2048  # Pixels; a larger image is downsampled.
MIN_VISUALIZATION_SIDE = 400  # Pixels; a smaller image is upsampled by an integer factor.
MAX_CAPTIONS = 300
FONT_FILES = ("Arial Unicode.ttf", "DejaVuSans.ttf", "arial.ttf")  # macOS, Linux, Windows
CLASS_COLORS = (  # Each contrasts with terrain and with black text.
    "yellow", "cyan", "hotpink", "orange", "lime", "violet", "tomato", "deepskyblue", "magenta",
    "aquamarine", "yellowgreen", "mediumpurple",
)  # fmt: skip


def draw_overview(
    sample: Sample, detections: Detections, class_names: Sequence[str]
) -> Image.Image:
    """Draw `detections`, given in image pixels, on the whole image of `sample`."""
    with sample.open() as reader:
        long_side = max(reader.axis_scales * reader.size)
        scales = min(1, MAX_VISUALIZATION_SIDE / long_side) * reader.axis_scales
        image = read_scaled(reader, scales)
    return draw_detections(image, detections.scale_boxes([*scales, *scales]), class_names)


def draw_detections(
    image: Image.Image, detections: Detections, class_names: Sequence[str], title: str = ""
) -> Image.Image:
    """Return a copy of `image` with boxes and captions, above a legend with the class counts.

    `detections` are in the pixels of `image`, sorted by descending score.
    """
    zoom = max(1, MIN_VISUALIZATION_SIDE // max(image.size))
    canvas = image.resize((image.width * zoom, image.height * zoom))
    detections = detections.scale_boxes(zoom)
    font_size = max(13, max(canvas.size) // 100)
    draw_boxes(canvas, detections)
    draw_captions(canvas, detections, class_names, font_size)

    legend_entries = [(title, "white")] if title else []
    for label, count in sorted(Counter(detections.labels.tolist()).items()):
        legend_entries.append((f"{class_names[label]} {count:,}", get_class_color(label)))
    if len(detections.labels) == 0:
        legend_entries.append(("no detections", "silver"))
    legend = draw_legend(legend_entries, canvas.width, font_size + 2)
    return make_grid([[canvas], [legend]], gap=0)


def draw_boxes(canvas: Image.Image, detections: Detections) -> None:
    """Outline each box in place, on the outside, so that a small object stays visible."""
    draw = ImageDraw.Draw(canvas)
    for (x1, y1, x2, y2), label, _ in detections[::-1].iterate_rows():  # Highest score on top.
        line_width = 1 if min(x2 - x1, y2 - y1) < 12 else 2
        corners = (x1 - line_width, y1 - line_width, x2 + line_width - 1, y2 + line_width - 1)
        draw.rectangle(corners, outline=get_class_color(label), width=line_width)


def draw_captions(
    canvas: Image.Image, detections: Detections, class_names: Sequence[str], font_size: int
) -> None:
    """Draw each box's class and score in place.

    A caption is omitted if its box is under twice the caption's height, or if it would overlap
    another box or caption.
    """
    draw = ImageDraw.Draw(canvas)
    font = load_font(font_size)
    height = font_size + 4
    occupied_boxes = detections.boxes
    long_sides = (detections.boxes[:, 2:] - detections.boxes[:, :2]).max(1)
    large_detections = detections[long_sides >= 2 * height][:MAX_CAPTIONS]
    for (x1, y1, _, y2), label, score in large_detections.iterate_rows():
        caption = collapse_whitespace(f"{class_names[label]} {score:.2f}")
        width = draw.textlength(caption, font) + 4
        left = max(0, min(x1 - 2, canvas.width - width))
        top = y1 - height - 2 if y1 > height + 2 else y2 + 2
        caption_box = np.array([[left, top, left + width, top + height]])
        if top + height <= canvas.height and not box_iou(caption_box, occupied_boxes).any():
            draw.rectangle(caption_box[0].tolist(), fill=get_class_color(label))
            draw.text((left + 2, top), caption, "black", font)
            occupied_boxes = np.concatenate([occupied_boxes, caption_box])


def draw_legend(entries: Sequence[tuple[str, str]], width: int, font_size: int) -> Image.Image:
    """Return an image of the (text, color) `entries`, wrapped at `width` pixels."""
    line_height = round(1.5 * font_size)
    margin = font_size // 3
    legend = Image.new("RGB", (width, line_height * len(entries)))
    draw = ImageDraw.Draw(legend)
    font = load_font(font_size)
    x, y = margin, 0
    for text, color in entries:
        text = collapse_whitespace(text)
        text_width = round(draw.textlength(text, font))
        if x > margin and x + text_width > width:
            x, y = margin, y + line_height
        draw.text((x, y + font_size // 6), text, color, font)
        x += text_width + font_size
    return legend.crop((0, 0, width, y + line_height))


def make_grid(rows: Sequence[Sequence[Image.Image]], gap: int = 4) -> Image.Image:
    """Arrange `rows` of images on a white background, `gap` pixels apart."""
    column_width = max(image.width for row in rows for image in row) + gap
    row_heights = [max(image.height for image in row) + gap for row in rows]
    grid = Image.new("RGB", (column_width * len(rows[0]) - gap, sum(row_heights) - gap), "white")
    for row_index, row in enumerate(rows):
        for column_index, image in enumerate(row):
            grid.paste(image, (column_index * column_width, sum(row_heights[:row_index])))
    return grid


@functools.cache
def load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load a system font if there is one: Pillow's default font has few non-ASCII glyphs."""
    for file_name in FONT_FILES:
        with suppress(OSError):
            return ImageFont.truetype(file_name, size)
    return ImageFont.load_default(size)


def get_class_color(label: int) -> str:
    return CLASS_COLORS[label % len(CLASS_COLORS)]


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
