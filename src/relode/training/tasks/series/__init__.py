"""From a file of measurements to a validated ODE."""

from relode.training.tasks.series.task import SeriesTask

__all__ = ["SeriesTask"]
