"""Eigenvectors and singular vectors, of which torch promises neither the signs nor, where values
repeat, the basis. What is compared is the matrix that they rebuild, and their orthogonality."""

from collections.abc import Sequence

from torch import Tensor
from torch.testing._internal.opinfo.core import OpInfo

# The positions of the vectors among each entry's results.
FREE_VECTORS = {
    "linalg.eigh": (1,),
    "linalg.svd": (0, 2),
    "svd": (0, 2),
    "svd_lowrank": (0, 2),
    "pca_lowrank": (0, 2),
}


def free_results(entry: OpInfo, arguments: int, leaves: int) -> list[int]:
    """Their positions among the leaves of a call's arguments and results."""
    return [arguments + n for n in FREE_VECTORS.get(entry.name, ()) if arguments + n < leaves]


def invariants(
    entry: OpInfo, results: Sequence[Tensor], for_gradients: bool = False
) -> Sequence[Tensor]:
    if entry.name not in FREE_VECTORS or len(results) == 1:
        return results
    if entry.name == "linalg.eigh":
        values, left = results
        right = left
    else:
        left, values, right = results
        right = right.mT if entry.name == "linalg.svd" else right
    count = values.size(-1)
    rebuilt = left[..., :count] * values.unsqueeze(-2) @ right[..., :count].mT
    # Torch's gradient leaves out the vectors that complete a basis.
    products = () if for_gradients else (left.mT @ left, right.mT @ right)
    return values, rebuilt, *products
