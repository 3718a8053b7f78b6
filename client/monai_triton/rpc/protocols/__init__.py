"""Triton's two protocols, behind one `Connection`."""

from monai_triton.rpc.connection import Connection, Endpoint


def connect(endpoint: Endpoint) -> Connection:
    """Return a new connection. Only its own protocol is imported, since each import is slow."""
    if endpoint.scheme.startswith("grpc"):
        from monai_triton.rpc.protocols._grpc import GrpcConnection

        return GrpcConnection(endpoint)
    from monai_triton.rpc.protocols._http import HttpConnection

    return HttpConnection(endpoint)
