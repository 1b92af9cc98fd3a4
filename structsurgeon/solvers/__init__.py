"""Hessians, error feedback, ADMM, peeling, and allocating a budget."""
