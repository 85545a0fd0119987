"""How good a series model is, in words."""

from typing import NamedTuple

from relode.naming import setting

# Fewer rows, or a shorter span in time units, cannot tell models apart.
LEAST_ROWS, LEAST_SPAN = 10, 3
BETTER = 0.9  # of a baseline's error: a smaller gain is within the luck of a short test
EXPLAINED = 0.2  # of a constant's error: under this, 96 % of the variance is explained
CERTAIN = 0.05  # of a constant's error: no luck gets under this, however short the span


class Trial(NamedTuple):
    """Free simulations of `rows` rows in all. The longest has `longest` rows, and lasts for `time`, in the `unit`.

    `errors` are those of the "model", a "constant" and the "linear" ODE, each unless it diverges.
    """

    kind: str
    errors: dict[str, float]
    rows: int
    longest: int
    time: float
    unit: str = ""

    def against(self, name: str) -> float:
        return max(self.errors["model"], 1e-12) / max(self.errors.get(name, float("inf")), 1e-12)

    def __str__(self) -> str:
        names = {"constant": "a constant's", "linear": "a linear ODE's"}
        ratios = " and ".join(f"{_times(self.against(x))} {names[x]}" for x in names if x in self.errors)
        length = "one run" if self.longest >= self.rows - 1 else f"runs of up to {self.longest:,} rows"
        how = f"in {length} over a time of {self.time:.4g}{self.unit}"
        return f"simulating {self.rows:,} {self.kind} rows freely, {how}, its error is {ratios}"


def verdict(
    unseen: Trial,
    training: Trial,
    span: float,
    is_linear: bool,
    leaves_noise: bool,
    reach: float,
    is_searched: bool,
) -> str:
    """The rows `unseen` in the fit span that many time units. The `training` rows give the longest simulations.

    `reach` is the time for which the model is expected to beat a constant. It `is_searched` if no setting or limit
    kept other forms from being tried.
    """
    if "model" not in unseen.errors:
        return f"The model is not to be trusted: it diverges when it simulates the {unseen.kind} rows."
    if "model" not in training.errors:
        return f"The model is not to be trusted: it diverges when it simulates all training rows, though {unseen}."
    constant, linear, lasting = (
        unseen.against("constant"),
        unseen.against("linear"),
        training.against("constant"),
    )
    is_brief = lasting > BETTER or (constant > BETTER and lasting > EXPLAINED)
    if is_brief and reach:
        words = f"The model predicts for a time of about {reach:.2g}{training.unit}"
        words += ", but in the long run is no better than a constant"
    elif constant > BETTER:
        words = "Nothing was learnt that holds, and the model is no better than a constant"
    elif is_brief:
        words = "The model is not to be trusted, since in the long run it is no better than a constant"
    elif not is_linear and max(linear, training.against("linear")) <= BETTER:
        words = "The model is better than a constant and a linear ODE"
        words += " (which diverges)" * ("linear" not in unseen.errors)
        words += ", but much is left unexplained" * (
            max(constant, lasting) > 2 * EXPLAINED and not leaves_noise
        )
    elif not is_linear:
        words = "The model is nonlinear and better than a constant, but not clearly better than a linear ODE"
        words += ", and much is left unexplained" * (max(constant, lasting) > EXPLAINED and not leaves_noise)
    elif leaves_noise:
        words = (
            "A linear model explains the data up to noise, so other forms can do no better than a linear ODE"
        )
    elif not is_searched:
        words = "The model is better than a constant, but no better than a linear ODE; other forms were not tried in full"
    elif max(constant, lasting) < EXPLAINED:
        words = "A linear model explains the data, and other forms do no better than a linear ODE"
    else:
        words = "The model is better than a constant, but no better than a linear ODE, and much is left unexplained"
    text = f"{words}: {unseen}. S{str(training)[1:]}."
    if unseen.rows < LEAST_ROWS or (span < LEAST_SPAN and max(constant, lasting) > CERTAIN):
        text = f"There is too little data to tell how good the model is. So far {text[0].lower()}{text[1:]}"
    if unseen.kind == "validation":
        text += f" No rows were held out ({setting('data.test_fraction')}), and the validation rows flatter the model."
    return text


def _times(ratio: float) -> str:
    if ratio >= 1e6:
        return "over a million times"
    return f"{ratio:,.0f} times" if ratio >= 9.95 else f"{ratio:#.2g} times"
