"""How requests reach a server: gRPC or HTTP, with tensors on the wire or in shared memory."""
