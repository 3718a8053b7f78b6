"""The native form of a 3-D convolutional network: kernels of our own for the CPU.

`tracing` finds the layers that a TorchScript network runs, `lowering` turns those into a few
passes over memory, and `program` runs the passes with the kernels in `kernels/`.
"""
