"""The code that runs inside Triton: the only part that imports its Python backend API.

Triton adds that API's classes only after it has imported a model, so annotations that name them
must not be evaluated.
"""
