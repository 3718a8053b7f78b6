"""From a mask to a SEG or an RTSTRUCT."""
