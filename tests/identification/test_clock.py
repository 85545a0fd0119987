"""Local times, times in two columns, and the unit of time that a stored model keeps."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import relode
from relode.data.files import ReadOptions, frame_table, read_table
from relode.errors import InputError
from relode.identification.options import RecordOptions
from relode.identification.records.columns import choose_columns
from relode.identification.records.reading import read_series

pytestmark = pytest.mark.usefixtures("undrawn")

# When the clocks went back, in UTC.
AUTUMNS = {
    "Europe/Berlin": datetime(2024, 10, 27, 1, tzinfo=UTC),
    "Europe/Dublin": datetime(2024, 10, 27, 1, tzinfo=UTC),
    "America/New_York": datetime(2023, 11, 5, 6, tzinfo=UTC),
    "Australia/Sydney": datetime(2024, 4, 6, 16, tzinfo=UTC),
}
BERLIN = "Europe/Berlin"
QUICK = ["data=series", "model.latent=0", "trainer.max_steps=2"]
DECAY = np.exp(-np.arange(48) / 16)


def logged(zone, minutes, change=None, rows=24):
    """A log around a change of the clocks, whose column y holds the true seconds."""
    moments = [
        (change or AUTUMNS[zone]) + timedelta(minutes=minutes * row) for row in range(-rows // 2, rows // 2)
    ]
    local = [f"{moment.astimezone(ZoneInfo(zone)):%Y-%m-%d %H:%M}" for moment in moments]
    return pd.DataFrame({"t": local, "y": [moment.timestamp() for moment in moments]})


def records_of(table, notes, **options):
    def choose(table, names):
        return choose_columns(table, names, RecordOptions(**options), notes), ()

    return read_series([("", table)], None, choose, notes)[1]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(frame, time="t", group=None, **settings):
        frame.to_csv(path := tmp_path_factory.getbasetemp() / "log.csv", index=False)
        table, notes = read_table(path, ReadOptions(**settings)), []
        return records_of(table, notes, time=time, group=group), " ".join(notes)

    return read


@given(st.sampled_from([*AUTUMNS]), st.sampled_from([1, 7, 20, 30, 45, 60]), st.sampled_from([1, -1]))
def test_a_repeated_hour_is_refused_until_the_zone_settles_it(read, zone, minutes, order):
    frame = logged(zone, minutes)[::order]
    hour = f"{AUTUMNS[zone].astimezone(ZoneInfo(zone)):%Y-%m-%d %H:%M}"
    with pytest.raises(InputError, match=f"hour from {hour} comes twice.*data.timezone"):
        read(frame)
    (record,), _ = read(frame, timezone=zone)
    assert record.times.tolist() == record.outputs[:, 0].tolist() == sorted(frame.y)


def test_interleaved_records_each_pass_the_repeated_hour(read):
    frame = pd.concat([logged(BERLIN, 20).assign(g=name) for name in "ab"]).sort_values("y")
    records, _ = read(frame, group="g", timezone=BERLIN)
    assert [own.times.tolist() for own in records] == [logged(BERLIN, 20).y.tolist()] * 2


def test_what_the_zone_cannot_settle_is_refused(read):
    frame = logged(BERLIN, 20)
    with pytest.raises(InputError, match="hour from 2024-10-27 02:00"):
        read(frame.sort_values("t"))
    for unsure in (frame.sort_values("t"), frame[:11]):
        with pytest.raises(InputError, match=r"02:00:00 in line 11 .* comes twice.*UTC offsets"):
            read(unsure, timezone=BERLIN)
    with pytest.raises(InputError, match=r"2024-03-31 02:00:00 .* does not exist"):
        read(logged("UTC", 20, datetime(2024, 3, 31, tzinfo=UTC)), timezone=BERLIN)
    with pytest.raises(InputError, match="applies to dates"):
        read(frame.assign(t=range(24)), timezone=BERLIN)


def test_the_hour_that_spring_skips_is_refused_until_the_zone_closes_it(read):
    frame = logged(BERLIN, 20, datetime(2024, 3, 31, 1, tzinfo=UTC))
    with pytest.raises(InputError, match=r"2024-03-31 02:00 is missing.*data\.timezone"):
        read(frame)
    (record,), notes = read(frame, timezone=BERLIN)
    assert record.times.tolist() == frame.y.tolist() and "missing" not in notes


def test_other_disorder_and_times_with_offsets_need_no_zone(read):
    frame = logged(BERLIN, 20)
    summer = frame.assign(t=frame.t.str.replace("-10-", "-07-"))
    assert "Sorted" in read(summer)[1]
    assert "Sorted" in read(frame, timezone="UTC")[1]
    steady = logged("UTC", 1, datetime(2024, 10, 27, 2, 30, tzinfo=UTC))
    assert "Sorted" in read(steady.iloc[[1, 0, 2, 2, *range(3, 24)]])[1]
    assert len(read(logged("UTC", 60, AUTUMNS[BERLIN]).loc[np.arange(24).repeat(2)])[0][0]) == 48
    offsets = frame.assign(t=pd.to_datetime(frame.y, unit="s", utc=True).dt.tz_convert(BERLIN))
    (record,), notes = read(offsets, timezone="Asia/Tokyo")
    assert record.times.tolist() == frame.y.tolist() and "instead of data.timezone" in notes


@pytest.mark.parametrize(
    ("day", "clock", "pattern"),
    [
        ("%Y-%m-%d", "%H:%M:%S", None),
        ("%Y%m%d", "%I:%M %p", None),
        ("%Y-%m-%d 00:00:00", "%H:%M+00:00", None),
        ("%d/%m/%Y", "%H:%M", "%d/%m/%Y"),
        ("%m/%d/%Y", "%H%M", "%m/%d/%Y %H%M"),
    ],
)
def test_a_date_and_a_time_of_day_make_one_time(read, day, clock, pattern):
    moments = [datetime(2024, 3, 1, 20, 30, tzinfo=UTC) + timedelta(hours=row) for row in range(8)]
    frame = pd.DataFrame([(f"{x:{day}}", f"{x:{clock}}", x.timestamp()) for x in moments], columns=[*"dcy"])
    (record,), _ = read(frame, ["d", "c"], date_format=pattern)
    assert record.times.tolist() == frame.y.tolist() and record.outputs.shape == (8, 1)


@pytest.mark.parametrize(
    ("time", "cause"),
    [
        ("cd", "date first"),
        ("tc", "without a time"),
        ("dy", "times of day"),
        ("dt", "times of day"),
        ("dcy", "or two"),
    ],
)
def test_two_columns_that_make_no_time_are_refused(read, time, cause):
    frame = logged("UTC", 20, AUTUMNS[BERLIN])
    with pytest.raises(InputError, match=cause):
        read(frame.assign(d=frame.t.str[:10], c=frame.t.str[11:], z=1.5), [*time])


def test_times_that_a_float_cannot_tell_apart_are_refused():
    def times(step):
        table = frame_table(
            pd.DataFrame({"t": pd.date_range("2024", periods=48, freq=step), "y": DECAY}), "log"
        )
        return records_of(table, [], time="t")[0].times

    np.testing.assert_allclose(np.diff(times("100us")), 1e-4, rtol=3e-3)
    with pytest.raises(InputError, match="Subtract the first time"):
        times("250ns")


def test_a_run_predicts_with_its_two_columns_and_its_zone(run, refusal):
    frame = logged(BERLIN, 20, rows=48)
    frame = pd.DataFrame({"Date": frame.t.str[:10], "Time": frame.t.str[11:], "y": DECAY})
    frame.to_csv("log.csv", index=False)

    Path("decay.ode").write_text("y' = -k * y\nk ~ 1e-4")
    common = [
        "data=series",
        "data.path=log.csv",
        "data.time=[Date,Time]",
        "field=equations",
        "field.path=decay.ode",
    ]
    assert "no time zone" in refusal(*common, "data.timezone=Berlin")
    fitted = run(*common, f"data.timezone={BERLIN}")
    assert fitted.metrics["parameters/k"] == pytest.approx(1 / (16 * 1200), rel=1e-4)
    run("action=predict", f"run={fitted.folder}", "input=log.csv", "output=out.csv", "warmup=3")
    pd.testing.assert_frame_equal(pd.read_csv("out.csv")[[*frame]], frame, atol=1e-4)


def test_python_is_told_how_to_settle_a_repeated_hour_and_keeps_the_zone():
    frame = logged(BERLIN, 20, rows=48).assign(y=DECAY)
    with pytest.raises(InputError, match=r'comes twice.* row 24 .* timezone="Europe/Berlin"'):
        relode.fit(frame, time="t")
    result = relode.fit(frame, time="t", timezone=BERLIN, equations="y' = -k * y; k ~ 1e-4")
    assert result.metrics["parameters/k"] == pytest.approx(1 / (16 * 1200), rel=1e-4)
    assert result.predict(frame, warmup=3).y.tolist() == pytest.approx(DECAY, abs=1e-4)


def test_numbers_are_months_only_if_they_jump_at_the_end_of_a_year():
    def fit(times):
        frame = pd.DataFrame({"t": times, "y": DECAY[: len(times)]})
        return relode.fit(frame, time="t", equations="y' = -k * y; k ~ 1e-3 in [0, 1]")

    assert fit(200001 + np.arange(12)).metrics["parameters/k"] == pytest.approx(1 / 16)
    dated = fit([*range(200007, 200013), *range(200101, 200107)])
    assert dated.metrics["parameters/k"] == pytest.approx(1 / 16 / (30.4 * 86400), rel=0.01)
    assert dated.predict(pd.DataFrame({"t": [200107, 200108]})).y[0] == pytest.approx(DECAY[12], rel=0.01)


def test_a_dataframe_has_its_time_in_two_columns():
    moments = pd.date_range("2024-03-01 20:00", periods=48, freq="h")
    frame = pd.DataFrame({"Date": moments.normalize(), "Time": moments.time, "y": DECAY})
    options = {"latent": 0, "ensemble": 1, "hidden": 2, "max_time": 1e-9}
    both = relode.fit(frame, time=["Date", "Time"], **options).predict(frame, warmup=3)
    one = relode.fit(single := pd.DataFrame({"y": DECAY}, moments), **options).predict(single, warmup=3)
    assert both.y.tolist() == one.y.tolist()
    pd.testing.assert_frame_equal(both[["Date", "Time"]], frame[["Date", "Time"]])


@pytest.mark.parametrize(
    "task", [[*QUICK, "data.time=t"], ["data=table", "data.target=y", "model.decay=0", "trainer.max_steps=2"]]
)
def test_a_model_that_was_fitted_to_counts_of_periods_keeps_them(run, task, weights):
    """Release 7b0c79d read a period as its count since 1970, and so stored the model of the first file."""
    pd.DataFrame({"t": 19723 + np.arange(48), "y": DECAY}).to_parquet("counts.parquet")
    pd.DataFrame({"t": pd.period_range("2024-01-01", periods=48, freq="D"), "y": DECAY}).to_parquet(
        "days.parquet"
    )
    folder = run(*task, "data.path=counts.parquet").folder
    for name in ("counts", "days"):
        run("action=predict", f"run={folder}", f"input={name}.parquet", f"output={name}.csv")
    pd.testing.assert_frame_equal(pd.read_csv("days.csv"), pd.read_csv("counts.csv"))
    before = weights(folder)
    assert torch.equal(weights(run(f"resume={folder}", "data.path=days.parquet").folder), before)
