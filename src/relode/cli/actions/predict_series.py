"""A series simulated from each record's warm-up rows."""

from relode.cli.actions.predict import read_input
from relode.cli.config.settings import Settings
from relode.cli.terminal import show_warning
from relode.data.files import write_table
from relode.identification.blackbox.model import SeriesModel
from relode.identification.blackbox.predicting import predict_series


def predict(model: SeriesModel, settings: Settings, stored: Settings) -> list[str]:
    table, notes = read_input(settings, stored, model, keep_empty=stored.data.dt is not None), list[str]()
    has_std = (stored.model.ensemble or 1) > 1
    write_table(
        str(settings.output), predict_series(model, table, settings.warmup, has_std, notes, show_warning)
    )
    return notes
