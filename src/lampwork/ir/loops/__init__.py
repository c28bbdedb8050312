"""The loop program: its buffers, its statements and its text."""
