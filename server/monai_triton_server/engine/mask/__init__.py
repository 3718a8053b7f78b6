"""From scores to labels, and what is done with a finished mask."""
