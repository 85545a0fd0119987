"""From a field to machine code. Nothing here knows of grids, steps or fits."""
