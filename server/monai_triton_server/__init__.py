"""Build, run and serve MONAI models on Triton. Nothing here is public but `backend`."""
