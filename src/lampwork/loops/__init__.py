"""The passes over the loop program. Those at the top suit any target; `cpu/` has the rest."""
