"""Sizes that the engine keeps to, and that whoever starts the server must know without torch."""

# A fast-mode tile's input and scores may take this much. Its activations take a few times more.
TILE_BYTES = 160 * 2**20
