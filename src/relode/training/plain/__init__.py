"""A user's LightningModule, trained as it is by a plain Trainer."""
