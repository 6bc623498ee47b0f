"""Each contestant is a module with `prepare(task)`, which builds and returns a `Solve`."""
