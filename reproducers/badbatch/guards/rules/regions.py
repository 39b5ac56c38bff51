"""The region operators of torchvision, whose kernels trust the image number of each box."""

import torch
from torch import Tensor

from badbatch.contract.failure import Kind
from badbatch.guards.table import BadArgument, rule, values_in


@rule(
    *(f"torchvision::{each}" for each in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")),
    via=("torchvision.ops.roi_align", "roi_pool", "their position-sensitive forms"),
)
def box_images(input: Tensor, rois: Tensor) -> BadArgument | None:
    """The first column of the boxes numbers an image of the batch."""
    if rois.ndim != 2:
        return None
    first = (torch.arange(rois.shape[1], device=rois.device) == 0).expand_as(rois)
    return values_in(rois, 0, len(input) - 1, Kind.INDEX_OUT_OF_RANGE, among=first)
