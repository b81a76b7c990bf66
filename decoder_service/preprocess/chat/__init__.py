"""Conversations: what the chat template makes of one, and what form its answer may take."""
