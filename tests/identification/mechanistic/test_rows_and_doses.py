"""Which rows are measurements, and how doses are given, against sums of exponentials."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from fits import DECAY, fit, noise
from hypothesis import given
from hypothesis import strategies as st

import relode

TIMES = np.arange(0.0, 13)
BODY = "A' = -k * A; A(0) = 0; DV = A / V; k ~ 1 in [0, inf]; V ~ 1 in [0, inf]\n"
TWO = "x' = -k * x; y' = k * x; x(0) = 8; y(0) = 0; k ~ 1\n"


def level(times, doses, k=0.3, volume=2):
    """Of (time, amount, duration). A measurement comes before a dose at its time."""
    total = np.zeros(len(times))
    for start, amount, duration in doses:
        since = np.maximum(times - start, 0)
        flowed = np.minimum(since, duration)
        share = -np.expm1(-k * flowed) / (k * duration) if duration else since > 0
        total += amount * share * np.exp(-k * (since - flowed))
    return total / volume


def dosed(doses, truth, **marks):
    """The rows of the `doses` first, as NONMEM's files may have them, and then the measurements."""
    measured = pd.DataFrame({"t": TIMES[1:], "AMT": 0.0, "DV": level(TIMES[1:], truth)} | marks)
    return pd.concat([pd.DataFrame(doses).assign(DV=0.0), measured], ignore_index=True).fillna(0)


def is_right(result):
    return result.parameters.estimate[["k", "V"]].tolist() == pytest.approx([0.3, 2], rel=1e-5)


@given(
    st.lists(
        st.tuples(st.integers(0, 11), st.floats(1, 9), st.sampled_from([0, 0.3, 1, 4.7, 20])), max_size=4
    )
)
def test_infusions_add_up_wherever_they_end(doses):
    rows = [{"t": start, "dose": amount, "hours": duration or None} for start, amount, duration in doses]
    frame = pd.DataFrame([{"t": t} for t in TIMES] + rows, columns=["t", "dose", "hours"]).sort_values(
        "t", kind="stable"
    )
    assert infusion().predict(frame).DV[TIMES].tolist() == pytest.approx(level(TIMES, doses), abs=1e-5)


@cache
def infusion():
    frame = {"t": TIMES, "dose": [5] + [None] * 12, "hours": 2.5, "DV": level(TIMES, [(0, 5, 2.5)])}
    result = fit(BODY + "A += 2 * dose / 2 over hours", frame)
    assert is_right(result)
    return result


@pytest.mark.parametrize(
    ("columns", "truth"),
    [
        ({}, [(0, 5, 0)]),
        ({"RATE": 2}, [(0, 5, 2.5)]),
        ({"dur": 1.5}, [(0, 5, 1.5)]),
        ({"ADDL": 2, "II": 4, "SS": 0}, [(0, 5, 0), (4, 5, 0), (8, 5, 0)]),
        ({"ADDL": 99, "II": 3.5, "RATE": 1}, [(3.5 * number, 5, 5) for number in range(4)]),
    ],
    ids=["zeros", "RATE", "DUR", "ADDL", "overlapping"],
)
def test_nonmems_columns_are_honoured(columns, truth):
    assert is_right(fit(BODY + "A += AMT", dosed([{"t": 0, "AMT": 5} | columns], truth)))


@pytest.mark.parametrize("mark", ["MDV", "evid"])
def test_marked_rows_are_no_measurements_and_are_not_even_read(mark):
    frame = dosed([{"t": 0, "AMT": 5, mark: 1}], [(0, 5, 0)]).astype({"DV": object})
    frame.loc[4, [mark, "DV"]] = 2, "haemolysed"
    assert is_right(fit(BODY + "A += AMT", frame))


def test_a_column_that_only_shares_a_name_with_nonmems_is_left_alone():
    assert is_right(fit(BODY + "A += AMT", dosed([{"t": 0, "AMT": 5, "rate": 70}], [(0, 5, 0)], rate=72)))


def test_a_condition_chooses_the_rows_of_each_dose():
    doses = [
        {"t": 0, "AMT": 5, "route": "IV"},
        {"t": 1, "AMT": 3, "route": "drip"},
        {"t": 2.5, "AMT": 4, "route": "iv"},
    ]
    frame = dosed(doses, [(0, 5, 0), (1, 3, 3), (2.5, 4, 0)], route="")
    result = fit(BODY + 'A += AMT if route == "iv" else 0; A += AMT if route != "iv" else 0 over 3', frame)
    assert is_right(result)
    ordered = frame.sort_values("t", kind="stable")
    assert result.model.simulate(ordered.t, inputs=ordered).outputs[-1] == pytest.approx(
        ordered.DV.iloc[-1], rel=1e-5
    )


@pytest.mark.parametrize(
    ("line", "columns", "message"),
    [
        ("A += AMT", {"SS": 1, "II": 12}, "column 'SS', row 0 .* steady state"),
        ("A += AMT", {"RATE": -2}, "column 'RATE'.* is negative"),
        ("A += AMT", {"ADDL": 3}, "a column II"),
        ("A += AMT", {"EVID": 4}, "resets the system"),
        ("A += AMT over 2", {"RATE": 1}, "two durations"),
        ("A += AMT^2", {"RATE": 1}, "must be a multiple of AMT"),
        ("A += AMT over k", {}, "a duration must follow from columns and constants"),
        ("A += AMT over -1", {}, "negative duration"),
        ("B' = AMT", {"ADDL": 3, "II": 2}, "the model takes none"),
    ],
)
def test_a_dose_that_cannot_be_given_is_refused(line, columns, message):
    with pytest.raises(relode.InputError, match=message):
        fit(BODY + line, dosed([{"t": 0, "AMT": 5} | columns], [(0, 5, 0)]))


def test_kinds_of_measurements_and_of_doses_are_not_mixed():
    frame = dosed([{"t": 0, "AMT": 5, "CMT": 1}, {"t": 1, "AMT": 5, "CMT": 2}], [(0, 5, 0)])
    with pytest.raises(relode.InputError, match="'CMT' differs between the doses"):
        fit(BODY + "A += AMT", frame)
    line, frame = BODY + "A += AMT if CMT == 1 else 0", frame.assign(DVID=1)
    frame.loc[5, ["DVID", "DV"]] = 2, 77.0
    with pytest.raises(relode.InputError, match='where="DVID == 1"'):
        fit(line, frame)
    assert is_right(fit(line, frame, where="DVID == 1"))


@pytest.fixture
def wide():
    x = 8 * np.exp(-0.3 * TIMES)
    return pd.DataFrame({"t": TIMES, "x": x + noise(0.1, 13), "y": 8 - x + noise(0.1, 13, 1)})


def test_a_long_table_gives_the_fit_of_the_wide_one(wide):
    expected, long = fit(TWO, wide), wide.melt("t", var_name="what")
    found = fit(TWO, long, long=["what", "value"])
    pd.testing.assert_frame_equal(found.parameters, expected.parameters, rtol=1e-5)
    assert found.predict(long).y[13:].tolist() == pytest.approx(found.predict(wide[["t"]]).y.tolist())
    numbered = long.replace({"x": "1", "y": "2.0"}).rename(columns={"value": "dv"})
    other = fit(TWO + "dv_1 = x; dv_2 = y", numbered, long=["what", "dv"])
    pd.testing.assert_frame_equal(other.parameters, expected.parameters, rtol=1e-5)
    with pytest.raises(relode.InputError, match="starts again"):
        fit(TWO, pd.concat([long, long]), long=["what", "value"])


@pytest.mark.parametrize("where", ['site == "Liver #1" and t != 5', "'liver #1' == site and not t == 5"])
def test_where_chooses_the_measurements(wide, where):
    both = pd.concat([wide.assign(site="liver #1"), wide.assign(site="blood", x=1.0)], ignore_index=True)
    pd.testing.assert_frame_equal(
        fit(TWO, both, where=where).parameters, fit(TWO, wide.drop(5)).parameters, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ('site == "livre"', "No row has the label 'livre' in 'site'. Did you mean 'liver'"),
        ("site == liver", "no column 'liver'. A label needs quotes"),
        ("t = 1", "compare with =="),
        ("t < 0", "No row with an output meets"),
    ],
)
def test_a_mistake_in_where_is_named(wide, where, message):
    with pytest.raises(relode.InputError, match=message):
        fit(TWO, wide.assign(site="liver"), where=where)


def test_several_columns_tell_records_apart_and_a_label_enters_the_equations():
    parts = [
        pd.DataFrame({"strain": strain, "well": well, "t": TIMES, "x": well * np.exp(-rate * TIMES)})
        for strain, rate in (("wt", 0.2), ("mutant", 0.5))
        for well in (1, 2)
    ]
    text = """x' = -(k + (extra if strain == "mutant" else 0)) * x; k ~ 1; extra ~ 1"""
    result = fit(text, pd.concat(parts, ignore_index=True), group=["strain", "well"])
    assert result.parameters.estimate[["k", "extra", "x(start)/mutant/2"]].tolist() == pytest.approx(
        [0.2, 0.3, 2]
    )
    found = result.predict(parts[3].drop(columns="x"))
    assert found.x.tolist() == pytest.approx(parts[3].x.tolist(), rel=1e-6) and [*found][:3] == [
        "strain",
        "well",
        "t",
    ]


BOLUS = "A' = -k * A; A += AMT; A(0) = 0; DV = A / V; k ~ 0.1; V ~ 10"


def test_choosing_measurements_has_no_say_in_the_doses():
    t = np.array([0, 0, 1, 2, 4, 8, 12.0])
    columns = {
        "t": t,
        "AMT": [100, 500, 0, 0, 0, 0, 0],
        "EVID": [1, 1, 0, 0, 0, 0, 0],
        "DV": 5 * np.exp(-0.15 * t),
    }
    with pytest.raises(relode.InputError, match="'CMT' differs between the doses"):
        fit(BOLUS, columns | {"CMT": [1, 3, 2, 2, 2, 2, 2]}, where="CMT == 2")
    with pytest.raises(relode.InputError, match="steady state"):
        fit(BOLUS, columns | {"SS": [1, 0, 0, 0, 0, 0, 0]}, where="SS == 0")


def test_a_dose_beside_each_measurement_at_its_time_is_refused():
    t = np.array([0, 1, 2, 4, 8.0]).repeat(2)
    with pytest.raises(relode.InputError, match=r"dose in row 1 .*repeats one at the same time"):
        fit(BOLUS, {"t": t, "AMT": 100 * (t == 0), "DV": 5 * np.exp(-0.15 * t)})


def test_records_whose_joined_names_are_alike_are_refused():
    columns = {
        "t": [0, 1, 2] * 2,
        "g": ["a/b"] * 3 + ["a"] * 3,
        "h": ["c"] * 3 + ["b/c"] * 3,
        "x": [3, 2, 1] * 2,
    }
    with pytest.raises(relode.InputError, match="both be called 'a/b/c'"):
        fit(DECAY, columns, group=["g", "h"])


def test_a_label_that_training_did_not_have_is_named():
    t = np.tile(np.arange(6.0), 2)
    columns = {
        "t": t,
        "strain": ["wt"] * 6 + ["mut"] * 6,
        "x": np.exp(-np.repeat([0.2, 0.5], 6) * t) + noise(0.01, 12),
    }
    result = fit("x' = -(a if strain == 'wt' else b) * x; x(0) = 1; a ~ 1; b ~ 1", columns, group="strain")
    with pytest.warns(relode.AccuracyWarning, match="no 'wtt' in 'strain'"):
        result.predict(pd.DataFrame({"t": [0, 1], "strain": "wtt"}))
