"""Reads the `.pt2` files that `torch.export.save` writes."""
