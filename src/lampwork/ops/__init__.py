"""What each operator means, written once."""
