"""Many scans into one results folder, which a second run completes."""
