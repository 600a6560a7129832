"""Evaluation: COCO metrics, error analysis, count error, coverage, results files and reports."""
