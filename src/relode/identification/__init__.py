"""Fitting ODEs to measurements: `relode.fit`, its result, and the fitted model."""
