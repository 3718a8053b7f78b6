"""A procedural abdominal CT and the small network that was trained on it."""
