"""Speed, as ratios to the fastest peer in the same run. Run with `make bench`."""
