"""What the checks read off a recording."""
