"""Hypothesis strategies for geometry."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation


@st.composite
def affines(draw, spacing_mm=(0.6, 4.0)):
    """Any axis order and flips, with unequal spacings, upright or oblique."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    signed = np.eye(3)[:, draw(st.permutations(range(3)))] * random.choice([1, -1], 3)
    turn = Rotation.from_rotvec(random.uniform(-0.2, 0.2, 3) * draw(st.booleans())).as_matrix()
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [turn @ signed * random.uniform(*spacing_mm, 3), random.uniform(-300, 300, 3)]
    )
    return affine


seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
