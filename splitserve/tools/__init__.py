"""The commands that work through a running server: `batch`, `bench` and `verify`."""
