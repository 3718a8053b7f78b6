"""Windows over an image: where they lie, running them, and blending their scores."""
