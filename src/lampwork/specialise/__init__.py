"""The partial evaluator, which runs a graph on symbols for the arguments of one call."""
