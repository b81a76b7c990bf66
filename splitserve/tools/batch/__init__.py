"""`splitserve batch`: many requests in, one resumable file of results out."""
