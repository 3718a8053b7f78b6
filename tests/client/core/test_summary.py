from monai_triton.core.report import cut_by_edge, warning
from monai_triton.core.summary import briefly


def test_many_labels_at_the_edge_share_a_line():
    other, cut = warning("edited", "it was edited"), [cut_by_edge(f"rib {n}") for n in range(9)]
    assert briefly([*cut[:3], other]) == [*cut[:3], other]
    assert [entry["message"] for entry in briefly([*cut, other])] == [
        "it was edited",
        "rib 0, rib 1, rib 2, rib 3 and 5 more are cut by the scan's edge; their volumes are too low",
    ]
