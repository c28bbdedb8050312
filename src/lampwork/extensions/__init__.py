"""Other libraries' operators, written with `lampwork.extend` alone. `ops/custom.py` lists them."""
