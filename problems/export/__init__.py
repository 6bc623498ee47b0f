"""A control problem as a DPP CVXPY problem, from linearised to the full epigraph."""
