"""From a request to token ids, media items and resolved options."""
