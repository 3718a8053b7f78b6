"""Reads references and corrected masks, in any format, as segments on a scan's grid."""
