"""Annotation readers, one module for each format, and annotation validation."""
