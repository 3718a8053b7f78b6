"""nnU-Net and TotalSegmentator beside the served model, on networks with seeded weights."""
