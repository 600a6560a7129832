"""The linear contrast stretch from high bit depth to 8 bits."""

import numpy as np

CLIP_PERCENT = 0.1  # The percentage of inliers that the stretch clips at each end.
MAX_OUTLIER_PERCENT = 2  # Outliers are recognized up to this percentage at each end.
MAX_NOISE_FRACTION = 0.25  # A range under this fraction of the median is sensor noise.


def drop_fill_values(values: np.ndarray) -> np.ndarray:
    """Drop the pixels of `values`, (3, N), that may be undeclared nodata, unless all of them may.

    Such a pixel has the same value in every band: zero, the minimum or the maximum.
    """
    for fill_value in (0, values.min(), values.max()):
        is_data = (values != fill_value).any(0)
        if is_data.any():
            values = values.compress(is_data, axis=1)
    return values


def compute_stretch_limits(values: np.ndarray) -> np.ndarray:
    """Return each band's black point and white point, (2, 3), from sampled pixels, (3, N)."""
    if not values.size:
        return np.zeros((2, 3))
    values = drop_fill_values(np.ascontiguousarray(values, np.float64))
    if not np.ptp(values, axis=1).any():  # A single colour, which gets a mid-range level.
        return np.array([values[:, 0] - abs(values[:, 0]), values[:, 0] + abs(values[:, 0])])

    # An outlier, such as a cloud, lies outside the central range by more than that range's width.
    percentiles = [MAX_OUTLIER_PERCENT, 50, 100 - MAX_OUTLIER_PERCENT]
    lower, median, upper = np.percentile(values, percentiles, axis=1, keepdims=True)
    is_dark_outlier = (values < lower - (upper - lower)).any(0)
    is_bright_outlier = (values > upper + (upper - lower)).any(0)
    inliers = values.compress(~(is_dark_outlier | is_bright_outlier), axis=1)
    low, high = np.percentile(inliers, [CLIP_PERCENT, 100 - CLIP_PERCENT], axis=1)

    # In open water or desert, the inliers are only noise, and the objects are the outliers.
    if (high - low <= MAX_NOISE_FRACTION * median[:, 0]).all():
        if is_bright_outlier.any():
            high = np.percentile(values[:, is_bright_outlier], 99, axis=1)
        high = np.maximum(high, low + 2 * MAX_NOISE_FRACTION * median[:, 0])
    return np.array([low, high])


def apply_stretch(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Map `values`, (3, H, W), to uint8, so that `limits`, (2, 3), become 0 and 255."""
    low, high = limits.astype(np.float32)[..., None, None]
    levels = np.fmin(np.fmax(values, low), high)  # Unlike clip, this also replaces NaN.
    levels -= low
    levels *= 255 / np.maximum(high - low, 1e-20)
    levels += 0.5
    return levels.astype(np.uint8)
