"""From values to tasks: where each value lives, which loops are fused, and what memory they share."""
