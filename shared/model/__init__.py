"""What both services know of a model. Importing any of it loads no torch."""
