"""Speed at every size, beside the peers. The method is in docs/speed.md."""
