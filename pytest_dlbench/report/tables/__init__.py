"""Results as tables. `pivots` arranges the numbers, `text` words them, and the rest lay out."""
