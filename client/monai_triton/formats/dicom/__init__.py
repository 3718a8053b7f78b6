"""DICOM: from files to volumes, and from a mask to a SEG or an RTSTRUCT."""
