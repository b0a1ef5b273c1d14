"""Measuring and keeping what a language model predicts: `evaluate`, and calibration. It needs torch."""
