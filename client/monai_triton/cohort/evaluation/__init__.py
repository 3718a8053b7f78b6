"""Score a results folder against references: `run` is the way in."""
