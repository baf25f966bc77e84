"""A float32 linear layer, with one output feature in each SIMD lane."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from pplmeter.backends.torch.ops.cpu.openmp import (
    get_matrix,
    get_tensor,
    iter_tasks,
    parallelize_kernel,
)
from pplmeter.backends.torch.ops.cpu.simd import (
    LANE_COUNT,
    accumulate_four_rows,
    broadcast_scalar,
    load_vector,
    store_vector,
)
from pplmeter.compat.torch import disable_torch_function

PANELS_PER_TASK = 4
INPUT_ELEMENTS_PER_TASK = 2**16  # approximately


def make_packed_linear(
    weight: Tensor, bias: Tensor | None
) -> Callable[[Tensor], Tensor]:
    """Return the function x -> x @ `weight`.T + `bias`.

    `weight`, of shape (out_features, in_features), is copied into panels of LANE_COUNT
    output features, each of which fits in a cache. The last panel overlaps the one
    before it, so that none is partly filled.
    """
    out_features, in_features = weight.shape
    if out_features < LANE_COUNT:
        return partial(nn.functional.linear, weight=weight, bias=bias)
    panels = weight.new_empty(-(-out_features // LANE_COUNT), in_features, LANE_COUNT)
    pack_panels(weight, panels)
    if bias is None:
        bias = weight.new_zeros(out_features)
    bias = bias.expand(out_features).contiguous()

    @disable_torch_function
    def apply_linear(x: Tensor) -> Tensor:
        y = x.new_empty(*x.shape[:-1], out_features)
        y_rows = y.view(-1, out_features)
        x_rows = x.contiguous().view(len(y_rows), in_features)
        multiply_panels(x_rows, panels, bias, y_rows)
        return y

    return apply_linear


@parallelize_kernel
def pack_panels(arguments: Any) -> None:
    """Copy a weight into panels of shape (panel_count, in_features, LANE_COUNT)."""
    weight, panels = get_tensor(arguments, 0)[0, 0], get_tensor(arguments, 1)[0]
    for index in iter_tasks(arguments, len(panels)):
        source = weight[min(index * LANE_COUNT, len(weight) - LANE_COUNT) :]
        panel = panels[index]
        for feature in range(weight.shape[1]):
            for lane in range(LANE_COUNT):
                panel[feature, lane] = source[lane, feature]


@parallelize_kernel
def multiply_panels(arguments: Any) -> None:
    """From x of shape (rows, in_features), panels and bias, fill y."""
    x, panels = get_matrix(arguments, 0), get_tensor(arguments, 1)[0]
    bias, y = get_matrix(arguments, 2)[0], get_matrix(arguments, 3)
    block_rows = 4 * max(INPUT_ELEMENTS_PER_TASK // x.shape[1] // 4, 4)
    block_count = -(-len(x) // block_rows)
    group_count = -(-len(panels) // PANELS_PER_TASK)
    zero = broadcast_scalar(0)
    for task in iter_tasks(arguments, group_count * block_count):
        group, block = divmod(task, block_count)
        panel_start, row_start = group * PANELS_PER_TASK, block * block_rows
        panel_stop = min(panel_start + PANELS_PER_TASK, len(panels))
        for index in range(panel_start, panel_stop):
            column = min(index * LANE_COUNT, len(bias) - LANE_COUNT)
            panel, panel_bias = panels[index], load_vector(bias[column:], 0)
            for row in range(row_start, min(row_start + block_rows, len(x)), 4):
                sums = accumulate_four_rows(x, row, panel, (zero, zero, zero, zero))
                for offset in range(4):
                    output = y[min(row + offset, len(x) - 1), column:]
                    store_vector(output, 0, sums[offset] + panel_bias)
