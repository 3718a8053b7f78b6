"""Memory budgets of the engine. The launcher reads them too, so this module needs no torch."""

# A slab of blended scores may take this much, unless one window's depth takes more.
SLAB_BYTES = 256 * 2**20
# A fast-mode tile's input and scores may take this much. Its activations take a few times more.
TILE_BYTES = 160 * 2**20
# Focused mode caches this much of the windows' scores.
WINDOW_CACHE_BYTES = 384 * 2**20
# nnU-Net's folds are blended apart while that takes this much, and otherwise averaged first.
FOLD_SUMS_BYTES = 2**30
