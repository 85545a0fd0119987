"""For each kind of LightningModule, what a run makes of its settings."""
