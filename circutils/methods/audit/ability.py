"""Is there a behaviour to explain?"""

import pandas as pd

from circutils.engine.metrics import MetricLike, as_metric
from circutils.methods.activations import measure
from circutils.models.model import Model
from circutils.results.verdicts import Finding
from circutils.stats import bootstrap, proportion

_MOST_PROMPTS = 128


def ability(model: Model, pairs: pd.DataFrame, metric: MetricLike) -> dict[str, Finding]:
    """How often the model favours the answer, and the gap between clean and corrupt, on one pair for each prompt."""
    rows = pairs.drop_duplicates("clean")[:_MOST_PROMPTS]

    def gaps(by: MetricLike) -> pd.Series:
        return measure(model, rows, by) - measure(model, rows, by, side="corrupt")

    accuracy = Finding(note="The pairs have no answers: add a column of them.")
    if "distractor" in rows:
        accuracy = Finding(proportion(measure(model, rows) > 0))
    elif "answer" in rows:
        accuracy = Finding(proportion(gaps("log_prob") > 0))
    if as_metric(metric).needs_clean:
        return {"accuracy": accuracy, "gap": Finding(note="A gap in KL is positive for any model.")}
    return {"accuracy": accuracy, "gap": Finding(bootstrap(gaps(metric)))}


def is_able(findings: dict[str, Finding]) -> bool:
    """Whether nothing that could be measured leaves the task in doubt."""
    return not (findings["accuracy"].estimate.low <= 0.5 or findings["gap"].estimate.low <= 0)
