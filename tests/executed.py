"""Run notebooks through the command line, and check what they leave."""

import json
import sys
import traceback
from contextlib import contextmanager, nullcontext
from unittest import mock

import matplotlib.pyplot as plt
import pandas as pd
import torch
import yaml
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from nbformat.v4 import new_output
from papermill.engines import Engine, papermill_engines
from traitlets.config import Config
from typer.testing import CliRunner

from circutils.running.cli import app


def run_grid(folder, *entries, kernel=False):
    """Cells run in this process, which has imported torch already, unless a `kernel` is asked for."""
    (folder / "grid.yaml").write_text(yaml.safe_dump({"runs": list(entries)}))
    with nullcontext() if kernel else in_process():
        result = CliRunner().invoke(app, ["run", str(folder / "grid.yaml"), "--out", str(folder)])
    logs = [log.read_text(encoding="utf-8")[-4000:] for log in folder.glob("runs/**/unfinished.log")]
    assert result.exit_code == 0, "\n".join([result.output, repr(result.exception), *logs])
    return folder / "figures" / "grid"


def assert_complete(run):
    figures = json.loads((run / "run.json").read_text(encoding="utf-8"))["figures"]
    assert figures and all(
        (run / f"{name}.{kind}").stat().st_size for name in figures for kind in ("png", "pdf", "csv")
    )
    claims = pd.read_csv(run / "claims.csv")
    assert list(claims) == ["claim", "paper", "value", "low", "high", "verdict"]
    return claims.set_index("claim").verdict


def in_process():
    """A context in which papermill starts no kernel."""
    return mock.patch.object(papermill_engines, "get_engine", lambda name: InProcess)


class InProcess(Engine):
    """A papermill engine with a fresh IPython shell in place of a kernel."""

    @classmethod
    def execute_managed_notebook(cls, nb_man, kernel_name, **options):
        with _shell() as shell:
            for at, cell in enumerate(nb_man.nb.cells):
                nb_man.cell_start(cell, at)
                if cell.cell_type == "code" and not _execute(shell, cell):
                    return nb_man.cell_exception(cell, at)
                nb_man.cell_complete(cell, at)


@contextmanager
def _shell():
    """A shell that leaves nothing behind, whatever a notebook sets in torch or matplotlib."""
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    onednn = torch.backends.mkldnn.enabled
    try:
        with plt.rc_context(), torch.enable_grad(), _rough_figures():
            yield shell
    finally:
        torch.backends.mkldnn.enabled = onednn
        shell.user_ns.clear()
        shell.cleanup()
        InteractiveShell.clear_instance()


@contextmanager
def _rough_figures():
    """Each figure is still drawn, but without the passes that measure its text to lay it out."""
    with (
        mock.patch.object(Figure, "savefig", _draw_once),
        mock.patch.object(ConstrainedLayoutEngine, "execute"),
        mock.patch("seaborn.matrix._draw_figure"),
    ):
        yield


def _draw_once(figure, path, *, save=Figure.savefig, **options):
    """The PNG is the whole figure, coarsely. The PDF is a blank page: only runs in a kernel draw it again."""
    save(Figure() if str(path).endswith(".pdf") else figure, path, **options | {"dpi": 40})


def _execute(shell, cell):
    """Fill in the cell's outputs. An error fails it, even one in showing a result, which a kernel only prints."""
    errors = []

    def fail(exc_tuple=None, *_, **__):
        errors.append(exc_tuple[1] if exc_tuple else sys.exception())

    cell.execution_count = shell.execution_count
    with capture_output() as shown, mock.patch.multiple(shell, showtraceback=fail, showsyntaxerror=fail):
        result = shell.run_cell(cell.source, store_history=True)
    plt.close("all")
    cell.outputs = [new_output("stream", text=shown.stdout)] if shown.stdout else []
    cell.outputs += [new_output("display_data", output.data) for output in shown.outputs]
    if error := result.error_before_exec or result.error_in_exec or next(iter(errors), None):
        lines = traceback.format_exception(error)
        cell.outputs += [new_output("error", ename=type(error).__name__, evalue=str(error), traceback=lines)]
    return not error
