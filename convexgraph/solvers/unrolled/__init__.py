"""Learned primal-dual solvers of quadratic programs, and what they are measured against."""
