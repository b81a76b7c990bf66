"""The encoder's gRPC service, and its HTTP port for probes and metrics."""
