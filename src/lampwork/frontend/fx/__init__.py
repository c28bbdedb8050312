"""Graphs from Dynamo and `torch.export`."""
