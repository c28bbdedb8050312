"""Python source and model files become graphs."""
