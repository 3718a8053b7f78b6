"""The DICOM node of `monai-triton receive`. It needs the `node` extra."""
