"""What ranks send each other, and the process groups that carry it."""
