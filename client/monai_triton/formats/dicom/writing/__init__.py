"""From a mask to a SEG, an RTSTRUCT or an SR."""
