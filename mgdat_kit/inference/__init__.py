"""Inference with a trained detector, and export of its detections."""
