"""action=predict: a saved model applied to a new file."""

from pathlib import Path
from pkgutil import resolve_name

import torch

from relode.cli.config.reading import parse_settings
from relode.cli.config.settings import Settings
from relode.cli.stored import numeric_columns
from relode.cli.terminal import show_notes
from relode.data.files import ReadOptions, Table, read_table
from relode.errors import InputError
from relode.folder import check_not_a_runs_file
from relode.models.base import Model
from relode.models.checkpoints import read_model


def predict(settings: Settings) -> None:
    if settings.input is None or settings.output is None:
        raise InputError("action=predict needs input=FILE to read and output=FILE to write.")
    model, config = read_model(str(settings.run), settings.trust)
    if model.kind == "module":
        raise InputError(
            "This model of your own takes batches, and has no columns to read. Use relode.load in Python."
        )
    stored, kind = parse_settings(config), "series" if model.kind == "equations" else model.kind
    if settings.warmup is not None and kind != "series":
        raise InputError("warmup does not apply to this run's model. It is for runs on data=series.")
    if settings.data.timezone is not None and kind != "series":
        raise InputError("data.timezone does not apply to this run's model. It is for runs on data=series.")
    sources = [settings.input, *(stored.data.path or ()), *filter(None, [stored.field.path])]
    check_output(Path(settings.output).expanduser(), [Path(source).expanduser() for source in sources])
    with torch.no_grad():
        show_notes(resolve_name(f"relode.cli.actions.predict_{kind}:predict")(model, settings, stored))
    print(f"Predictions are in {settings.output}")


def read_input(settings: Settings, stored: Settings, model: Model, keep_empty: bool) -> Table:
    """With the training file's way of writing dates, and its lack of a header, unless the command says otherwise."""
    options = stored.data.given("date_format", "timezone")
    options["counted"] = numeric_columns(model.spec())
    if stored.data.header is False:
        options["header"] = False
    return read_table(
        str(settings.input), ReadOptions(**options | settings.data.reading(), keep_empty=keep_empty)
    )


def check_output(output: Path, sources: list[Path]) -> None:
    """Refuse to write over what the run reads or keeps, under whatever name."""
    for source in (source for source in sources if source.exists()):
        places = [output, *output.resolve().parents]
        covers_it = output.is_dir() and source.is_dir() and source.resolve().is_relative_to(output.resolve())
        if covers_it or any(place.exists() and place.samefile(source) for place in places):
            raise InputError(
                f"output={output} would write over or into the input {source}. Choose another path."
            )
    check_not_a_runs_file(output)
