"""Continuous normalising flows, as a plain LightningModule."""
