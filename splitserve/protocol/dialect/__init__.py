"""What the HTTP dialects share. Each `*_format` package reads and writes one, over these parts."""
