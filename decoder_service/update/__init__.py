"""Replaces the served weights without a restart. No answer mixes two sets."""
