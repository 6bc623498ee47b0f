"""Costs, the control problem, its local model, and that model as a DPP CVXPY problem."""
