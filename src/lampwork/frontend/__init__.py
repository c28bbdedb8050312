"""Python source and FX graphs become graphs."""
