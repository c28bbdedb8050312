"""The calls that a user declares, such as `forward(float32[batch=1..32,512], 16000)`.

Exporting, preparing and the command line all read this one notation.
"""
