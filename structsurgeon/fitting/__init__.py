"""Statistics, the budget, and the fit of one matrix."""
