"""The kinds of edit, in the rounds in which they are proposed.

To add one, write a function from a `Hole` to its `Change`s in one of these modules, and list it here.
"""

from collections.abc import Callable

from tinygrad_mlp.check.mending import additions, derived, layouts, repairs, routes
from tinygrad_mlp.check.mending.holes import Changes, Hole

Family = Callable[[Hole], Changes]

ANEW = 2  # the round that writes steps anew

# Each with the least cost that its edits have.
ROUNDS: list[tuple[float, list[Family]]] = [
    (
        0.0,
        [
            repairs.part_removed,
            repairs.other_variable,
            repairs.other_index,
            repairs.other_constant,
            repairs.other_switch,
            repairs.other_condition,
            repairs.other_key,
            layouts.other_slice,
            layouts.other_window,
            repairs.other_operator,
            repairs.other_grouping,
            layouts.other_transpose,
            layouts.other_axis_order,
            layouts.other_subscripts,
            layouts.other_turn,
            repairs.other_call,
            layouts.other_order,
            layouts.other_reduction,
            additions.missing_scale,
            additions.other_loss,
        ],
    ),
    (
        1.6,
        [
            additions.missing_scales,
            additions.missing_factor,
            additions.missing_matrix,
            additions.missing_term,
            additions.missing_step,
            additions.bias_left_out,
            additions.missing_call,
            additions.variable_for_a_formula,
            additions.variable_for_a_number,
            additions.formula_from_elsewhere,
            additions.missing_start,
            additions.missing_flip,
            additions.other_slope,
            additions.softmax_rule,
        ],
    ),
    (2.8, [routes.written_anew, derived.from_the_tape]),
    (3.1, [additions.missing_product]),
]
