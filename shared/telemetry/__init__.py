"""Logs, traces and metrics, for both services. Ranks import only `logs`."""
