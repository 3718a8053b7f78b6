"""`monai-triton review`: the page in `static/`, and its routes."""
