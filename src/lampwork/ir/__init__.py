"""The SSA graph, its types, scalar expressions and the loop program."""
