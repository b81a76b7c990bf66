"""Sockets, keys and TLS, for gRPC and HTTP."""
