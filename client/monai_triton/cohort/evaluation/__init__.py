"""Scores a results folder against references. `run.evaluate_folder` does all of it."""
