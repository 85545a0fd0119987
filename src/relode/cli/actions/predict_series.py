"""A fitted model simulated for a file's times, inputs and doses, from each record's warm-up rows."""

from relode.cli.actions.predict import read_input
from relode.cli.config.settings import Settings
from relode.cli.terminal import show_warning
from relode.data.files import write_table
from relode.identification import predicting
from relode.identification.model import FittedModel


def predict(model: FittedModel, settings: Settings, stored: Settings) -> list[str]:
    table, notes = read_input(settings, stored, model, keep_empty=stored.data.dt is not None), list[str]()
    wants_band = (stored.model.ensemble or 1) > 1
    columns = predicting.predict(model, table, settings.warmup, wants_band, notes, show_warning)
    write_table(str(settings.output), columns)
    return notes
