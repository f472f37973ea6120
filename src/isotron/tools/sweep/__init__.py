"""`isotron sweep`: validates a grid of runs, trains them side by side, and compares them."""
