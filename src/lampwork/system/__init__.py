"""What lampwork asks of the operating system and of the Python process."""
