"""What a notebook saves: figures with their data, tables, claims and `run.json`."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes

from circutils.errors import InputError, unknown
from circutils.io.files import short_name
from circutils.io.tables import read_csv, write_csv
from circutils.models import checkpoints
from circutils.plots import THEME
from circutils.results.claims import Claims
from circutils.running import parameters, provenance
from circutils.running.resuming import Steps


class Report:
    """Start a notebook: `report = cu.Report("name", globals())`, in the cell after its parameters.

    This checks the parameters, converts them to the types of their defaults in place, and sets the
    figure theme. Results go to the parameter `out`, or else to `results/NAME/` under a name of their own.
    """

    def __init__(self, name: str, namespace: dict[str, Any]) -> None:
        self.name, self._started = name, time.monotonic()
        self.parameters = _checked_parameters(namespace)
        namespace.update(self.parameters)
        models = provenance.models_in(self.parameters)
        self._revisions = {key: checkpoints.revision(model) for key, model in models.items()}
        own_name = provenance.run_name(models, self.parameters | self._revisions)
        self._folder = Path(self.parameters.get("out") or Path("results", name, own_name))
        self._figures: dict[str, str] = {}
        self._steps = Steps({"notebook": name} | self.parameters | self._revisions, namespace["In"])
        mpl.rcParams.update(THEME)
        pd.set_option("display.html.use_mathjax", False)  # a prompt's $ in a table is a dollar sign

    @property
    def folder(self) -> Path:
        """Made when it is first needed, so that a failed start leaves none behind."""
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder

    def resumable(self, *inputs: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Decorate a slow function that returns a table or an `Update`, so that an interrupted run need not redo it.

        A result is reused if the parameters, models, package, cells executed so far, `inputs` (the data that the
        function reads) and its arguments are all the same. A table comes back as it would from a CSV file.
        """
        return lambda function: self._steps.resumable(function, inputs)

    def table(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        """Save `NAME.csv`, with the index if that is named, and return the table for display."""
        write_csv(table.reset_index(drop=not any(table.index.names)), self._path(name, "csv"))
        return table

    def figure(self, name: str, ax: Axes, data: pd.DataFrame) -> None:
        """Save the figure that holds `ax` as `NAME.png` and `NAME.pdf`, and what it shows as `NAME.csv`."""
        figure = ax.get_figure(root=True)
        assert figure is not None
        self.table(name, data)
        figure.savefig(self._path(name, "png"), dpi=130)
        figure.savefig(self._path(name, "pdf"), metadata={"CreationDate": None})
        self._figures[name] = (figure.get_suptitle() or ax.get_title("left")).replace(r"\$", "$")

    def finish(self, claims: Claims) -> Claims:
        """Save `claims.csv` and `run.json`, and return the claims for display."""
        self.table("claims", claims.to_frame())
        seconds = time.monotonic() - self._started
        provenance.write_record(
            self.folder, self.name, self.parameters, self._revisions, seconds, figures=self._figures
        )
        self._steps.forget()
        return claims

    def _path(self, name: str, suffix: str) -> Path:
        if not re.fullmatch(r"\w[\w-]*", name):
            raise InputError(f"{name!r} cannot name a file: use letters, digits, - and _.")
        return self.folder / f"{name}.{suffix}"


def _checked_parameters(namespace: dict[str, Any]) -> dict[str, Any]:
    history = namespace.get("In", [])
    cells = [at for at, source in enumerate(history) if source.lstrip().startswith(parameters.FIRST_LINE)]
    if not cells:
        raise InputError(
            f"Run the parameters cell first; its first line must start with {parameters.FIRST_LINE!r}."
        )
    names = list(parameters.assignments(history[cells[-1]]))
    for source in history[cells[-1] + 1 :]:
        if source.startswith("# Parameters\n"):  # the cell that papermill injects
            names += [name for name in parameters.assignments(source) if not name.startswith("PAPERMILL_")]
    return parameters.resolve(history[cells[-1]], {name: namespace[name] for name in names})


def read_runs(
    runs: Iterable[str | Path], table: str, *, model: str = "", setting: Callable[[Any], str] | None = None
) -> pd.DataFrame:
    """One saved table from every finished run in or under the given folders, or from those of one `model`.

    The runs' parameters join it, less any that is a list or already a column, and `run` names the folder. `setting`
    makes a column of labels from each run's parameters, as in `lambda run: f"{run.model}, {run.task}"`. Models
    have their short names there, and runs with the same label are told apart by the ends of their names.
    """
    runs, parts, labels = list(runs), [], {}
    for folder in (path.parent for run in runs for path in sorted(Path(run).rglob("run.json"))):
        record = not folder.name.startswith(".") and provenance.read_record(folder)
        if not record or model not in ("", (given := record["parameters"]).get("model")):
            continue
        if not (path := folder / f"{table}.csv").is_file():
            raise unknown(f"table of {folder.name}", table, sorted(p.stem for p in folder.glob("*.csv")))
        part = read_csv(path)
        columns = {k: v for k, v in given.items() if k not in part and not isinstance(v, list | dict)}
        parts.append(part.assign(run=folder.name, **columns))
        if setting:
            short = {key: short_name(name) for key, name in provenance.models_in(given).items()}
            labels[folder.name] = setting(SimpleNamespace(**given | short))
    if not parts:
        raise InputError(
            f"There are no finished runs{f' of {model}' * bool(model)} in {', '.join(map(str, runs))}: "
            "make some with `circutils run`."
        )
    found, uses = pd.concat(parts, ignore_index=True), Counter(labels.values())
    distinct = {run: label + f" {run[-6:]}" * (uses[label] > 1) for run, label in labels.items()}
    return found.assign(setting=found.run.map(distinct)) if setting else found
