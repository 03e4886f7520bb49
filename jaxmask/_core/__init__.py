"""What the families share: argument handling, precision, sums, distances and sharding."""
