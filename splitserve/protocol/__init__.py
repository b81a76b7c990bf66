"""What everyone speaks: records, errors, and their forms in protobuf and JSON."""
