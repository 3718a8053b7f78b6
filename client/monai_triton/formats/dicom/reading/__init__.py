"""From DICOM files to volumes, and from a SEG or an RTSTRUCT to its segments."""
