"""The measurements in docs/results.md. Run them all with `make benchmark`."""
