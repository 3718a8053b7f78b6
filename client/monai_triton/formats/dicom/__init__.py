"""DICOM. The modules here hold what reading and writing share: patients, slices and their grid."""
