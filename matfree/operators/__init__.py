"""Linear maps on blocks, and the adapters that turn users' objects into them."""
