"""Runs every corpus of programs through every way into lampwork. See docs/testing.md.

`ways.py` is the table of ways, and `corpora.py` that of corpora. A corpus turns a `Job` into
`Trial`s, each of which ends in a `Verdict`. `workers.py` runs them, and `results.py` keeps count.
"""
