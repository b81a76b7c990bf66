"""What the layers cache, and where that lies in a rank's one pool of equal pages."""
