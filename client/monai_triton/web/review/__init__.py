"""`monai-triton review`: the page in `static/`, its routes, and its viewer."""
