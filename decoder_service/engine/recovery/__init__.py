"""What happens when a rank is lost: its replacement, and the request that may have caused it."""
