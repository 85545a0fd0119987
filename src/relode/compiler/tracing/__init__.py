"""From one call of a user's field to its graph, or to the reason why it has none."""
