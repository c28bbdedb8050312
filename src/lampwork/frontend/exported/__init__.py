"""The parts of a program from `torch.export`, whether live or in a file. They need no torch."""
