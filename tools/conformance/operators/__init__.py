"""The corpus of `op_db`, the samples with which PyTorch tests its own operators."""
