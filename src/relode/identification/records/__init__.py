"""From tables to records of measurements over time."""
