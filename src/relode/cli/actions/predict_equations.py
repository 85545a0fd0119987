"""Fitted equations simulated for a file's times, inputs and doses."""

from relode.cli.actions.predict import read_input
from relode.cli.config.settings import Settings
from relode.cli.terminal import show_warning
from relode.data.files import write_table
from relode.identification.mechanistic.model import EquationModel
from relode.identification.mechanistic.predicting import predict_equations


def predict(model: EquationModel, settings: Settings, stored: Settings) -> list[str]:
    table, notes = read_input(settings, stored, model, keep_empty=stored.data.dt is not None), list[str]()
    write_table(str(settings.output), predict_equations(model, table, settings.warmup, notes, show_warning))
    return notes
