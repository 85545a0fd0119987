"""What a LightningModule's `predict_step` makes of the rows of a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from relode.cli.actions.predict import read_input
from relode.cli.config.settings import Settings
from relode.data.files import write_table
from relode.errors import InputError
from relode.models.own import SelfTraining


def predict(model: SelfTraining, settings: Settings, stored: Settings) -> list[str]:
    """Columns with an entry for each row are added to the file's own. Any others are a table by themselves."""
    module = model.network
    if not hasattr(module, "input_columns"):
        raise InputError(
            "This model of your own takes batches, and has no columns to read. Give it input_columns and a "
            "predict_step, or use relode.load in Python."
        )
    table, notes = read_input(settings, stored, model, keep_empty=False), list[str]()
    rows = np.column_stack([table.numbers(name) for name in module.input_columns])
    found = module.predict_step(torch.from_numpy(rows), 0)
    if not isinstance(found, Mapping) or not all(getattr(x, "ndim", None) == 1 for x in found.values()):
        raise InputError(
            "For action=predict, predict_step must return a dictionary of columns, each of one axis."
        )
    if (is_holed := np.isnan(rows).any(1)).any():
        notes.append(
            f"{is_holed.sum()} row(s) have a missing cell, first {table.where(int(is_holed.argmax()))}."
        )
    columns: dict[str, Any] = {name: values.tolist() for name, values in found.items()}
    if all(len(values) == len(rows) for values in columns.values()):
        read = dict(zip(map(table.find, module.input_columns), rows.T, strict=True))
        columns = {name: read[name] if name in read else table.text(name) for name in table.names} | columns
    write_table(str(settings.output), columns)
    return table.notes + notes
