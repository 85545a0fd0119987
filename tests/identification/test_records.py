"""Files as they come: what is read, what is held out, and what is refused."""

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import relode
from relode.data.files import ReadOptions, frame_table, read_table
from relode.identification.blackbox.scales import find_units
from relode.identification.options import RecordOptions
from relode.identification.records.columns import choose_columns
from relode.identification.records.holds import about_missing_inputs, bridged
from relode.identification.records.outliers import wild
from relode.identification.records.reading import read_records
from relode.identification.records.record import Columns, Record
from relode.identification.records.splits import hold_out

TIMES = np.arange(12.0)
WAVE = {"t": TIMES, "y": np.sin(TIMES)}


def read(tmp_path, text, hold="zoh", group=None):
    (tmp_path / "data.csv").write_text(text)
    table, notes = read_table(tmp_path / "data.csv", ReadOptions()), []
    columns = Columns(outputs=["y"], inputs=["u"], time="t", group=[group] if group else [])
    records = read_records(table, columns, notes)
    notes += about_missing_inputs(records, ["u"], [hold])
    return [bridged(each, [hold]) for each in records], " ".join(notes)


def record(outputs):
    rows = np.arange(len(outputs))
    return Record.of_arrays(rows * 1.0, np.array(outputs, dtype=float)[:, None], np.zeros((len(rows), 0)))


@pytest.mark.parametrize(("hold", "between"), [("zoh", 1), ("linear", 2)])
def test_outputs_are_never_filled_in_and_inputs_follow_their_hold(tmp_path, hold, between):
    (only,), notes = read(tmp_path, "t,u,y\n0,1,\n1,,5\n3,4,NA\n4,4,7\n", hold)
    assert np.array_equal(only.outputs[:, 0], [np.nan, 5, np.nan, 7], equal_nan=True)
    assert only.inputs[:, 0].tolist() == [1, between, 4, 4]
    assert "'u' is missing" in notes and "line 3" in notes


def test_interleaved_records_keep_their_own_times_and_rows(tmp_path):
    records, notes = read(tmp_path, "g,t,u,y\na,1,0,1\nb,5,0,2\na,0,0,3\nb,7,0,4\nb,8,0,5\n", group="g")
    assert [own.times.tolist() for own in records] == [[0, 1], [5, 7, 8]]
    assert [own.rows.tolist() for own in records] == [[2, 0], [1, 3, 4]]
    assert "Sorted" in notes


@given(st.lists(st.integers(2, 60), min_size=1, max_size=8), st.floats(0, 0.9))
def test_no_scored_row_is_a_training_row(sizes, fraction):
    starts = np.cumsum([0, *sizes])
    split = hold_out(
        [record(first + np.arange(size)) for first, size in zip(starts, sizes, strict=False)], fraction
    )
    trained = {value for own in split.train for value in own.outputs[:, 0]}
    scored = {
        value for own, rows in zip(split.test, split.warmups, strict=True) for value in own.outputs[rows:, 0]
    }
    assert trained and not trained & scored
    assert fraction or not scored


@pytest.mark.parametrize(
    ("outputs", "limits"),
    [
        (np.sin(0.1 * np.arange(400)).clip(None, 0.8), [-np.inf, 0.8]),
        (np.sin(0.1 * np.arange(400)).clip(0, None), [0, np.inf]),
        (np.sin(0.1 * np.arange(400)).round(2), [-np.inf, np.inf]),
        (np.tile(1 - np.exp(-np.arange(100) / 5), 3).round(3), [-np.inf, np.inf]),
        (np.r_[np.zeros(100), np.arange(100)], [-np.inf, np.inf]),
    ],
    ids=["ceiling", "floor", "rounded peaks", "steady state", "at rest"],
)
def test_only_an_output_that_runs_into_a_limit_saturates(outputs, limits):
    assert find_units([record(outputs)], "scaled", True).limits == [limits]
    assert np.isinf(find_units([record(outputs)], "scaled", False).limits).all()


@pytest.mark.parametrize(
    ("columns", "arguments", "words"),
    [
        ({"t": [0, 1, 2], "y": [1, 2, 4]}, [], ["Too few rows"]),
        (WAVE | {"t": 0 * TIMES}, [], ["Too few rows", "data.time"]),
        (WAVE | {"y": 0 * TIMES}, [], ["'y' is constant"]),
        (WAVE | {"z": np.nan}, ["data.outputs=[y,z]"], ["'z' is empty"]),
        (WAVE | {"u": np.nan}, ["data.inputs=[u]"], ["'u' has no value"]),
        (WAVE | {"y": [*TIMES[:5], "oops", *TIMES[6:]]}, ["data.outputs=[y]"], ["oops", "line 7", "'y'"]),
        (WAVE | {"t": TIMES % 6}, [], ["starts again", "line 8", "data.group"]),
        (WAVE, ["data.outputs=[x]"], ["'x'", "y"]),
        (WAVE, ["data.outputs=[y]", "data.inputs=[y]"], ["named twice"]),
        (WAVE, ["data.dt=1"], ["not both"]),
        (WAVE, ["data.time=null"], ["data.time", "data.dt"]),
        (WAVE, ["data.hold=cubic"], ["data.inputs"]),
        (WAVE, ["data.residuals=log"], ["positive", "line 2", "'y'"]),
        (WAVE, ["field.nodes=4"], ["field.nodes"]),
        (WAVE, ["model.neural_term=true"], ["your own"]),
    ],
)
def test_a_mistake_is_named(refusal, saved, columns, arguments, words):
    message = refusal(*saved(columns), *arguments)
    assert all(word in message for word in words), message


def test_a_clock_passes_midnight_and_a_switch_is_an_input(tmp_path):
    (only,), _ = read(tmp_path, "t,u,y\n23:59:00,on,1\n23:59:30,OFF,2\n00:00:10,on,3\n")
    assert np.diff(only.times).tolist() == [30, 40]
    assert only.outputs[:, 0].tolist() == [1, 2, 3] and only.inputs[:, 0].tolist() == [1, 0, 1]


def test_interleaved_records_without_a_group_get_a_note(tmp_path):
    assert "data.group" in read(tmp_path, "t,u,y\n" + "0,0,1\n" * 3 + "1,0,2\n" * 3)[1]


def test_files_of_one_name_stay_apart_and_none_is_read_twice(run, refusal, tmp_path, lag, figures):
    for index, name in enumerate("abc"):
        (tmp_path / name).mkdir()
        lag[40 * index :][:40].to_csv(f"{name}/log.csv", index=False)
    common = ["data=series", "data.time=t", "data.inputs=[u]", "model.latent=0", "trainer.max_steps=2"]
    run(*common, "data.path=[a/log.csv,b/log.csv,c/log.csv]")
    assert sorted(axes.get_title() for axes in figures["fit"].axes) == ["a/log.csv", "b/log.csv", "c/log.csv"]
    assert "twice" in refusal(*common, "data.path=[a/log.csv,b/../a/log.csv]")


def test_a_record_of_one_row_does_not_take_the_place_of_the_test():
    split = hold_out([*(record(np.arange(20) + first) for first in range(3)), record([1])], 0.2)
    assert [own.outputs[0, 0] for own in split.test] == [2] and len(split.train) == 3


@pytest.mark.parametrize(
    ("name", "values", "is_output"),
    [
        ("rownames", [1, 2, 5], False),
        ("Unnamed: 0", [0, 1, 2], False),
        ("Sample no.", [7, 8, 9], False),
        ("NO", [3, 9, 4], True),
    ],
)
def test_row_numbers_are_an_output_only_if_named(name, values, is_output):
    table = frame_table(pd.DataFrame({name: values, "t": [0, 1, 2], "y": [1, 2, 3]}), "log")
    assert choose_columns(table, table.names, RecordOptions(time="t"), []).outputs == [name] * is_output + [
        "y"
    ]
    assert choose_columns(table, table.names, RecordOptions(time="t", outputs=[name]), []).outputs == [name]


def test_a_stored_run_keeps_the_outputs_that_it_took_by_default(run, saved, undrawn):
    """Release 7b0c79d took R's row names for an output."""
    arguments = [*saved(WAVE | {"rownames": TIMES + 1}), "model.latent=0", "trainer.max_steps=1"]
    config = run(*arguments, "data.outputs=[y,rownames]").folder / "config.yaml"
    stored = yaml.safe_load(config.read_text())
    del stored["data"]["outputs"]
    config.write_text(yaml.safe_dump(stored))
    assert "test/rmse/rownames" in run(f"resume={config.parent}").metrics


def test_row_names_are_no_input_of_a_table_by_default(run, saved, undrawn):
    saved(WAVE | {"rownames": TIMES + 1})
    result = run("data=table", "data.path=data.csv", "data.target=y", "model.decay=0", "trainer.max_steps=0")
    assert relode.load(result.folder).inputs == ["t"]


@pytest.mark.parametrize("rate", [0.9, 1.5, 3])
def test_the_first_reading_of_a_fast_decay_is_not_wild(rate):
    values, inputs = (
        np.exp(-rate * np.arange(30) + np.random.default_rng(0).normal(0, 0.05, 30)),
        np.empty((30, 0)),
    )
    assert not wild(values, inputs).any() and not wild(values[::-1], inputs).any()
    assert wild(np.r_[1e4, np.linspace(2, 1, 29)], inputs).tolist() == [True] + [False] * 29
