"""Is the heatmap simple enough to read?"""

import torch
from torch import Tensor

from xaikit.core.maps import ascending
from xaikit.core.methods import metric
from xaikit.core.precision import in_double


@metric("Sparseness", "higher", "complexity", "Chalasani et al. 2020, arXiv:1810.06583")
def sparseness(heatmap: Tensor) -> Tensor:
    """The Gini index of heatmaps (N, H, W): 0 if all pixels are equal, near 1 if one has it all.

    With the n values sorted upwards, it is sum_i (2 i - n - 1) L_i / (n sum_i L_i).
    """
    values = in_double(ascending(heatmap.flatten(1)))
    n = values.shape[1]
    return values @ torch.arange(1 - n, n, 2).to(values) / (n * values.sum(1))
