"""Detector construction, backbone variants, test-time augmentation and compilation."""
