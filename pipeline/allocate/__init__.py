"""From measured sensitivities to a Plan: the legal choices, the knapsack and the studies."""
