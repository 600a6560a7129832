"""Datasets: discovery, splits, built-in datasets, statistics and the resize policy."""
