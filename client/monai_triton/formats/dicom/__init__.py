"""DICOM. The modules here hold what reading and writing share: slices, and where they lie."""
