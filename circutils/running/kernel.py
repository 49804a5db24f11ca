"""Execute one notebook with papermill, in a kernel of the runner's own Python."""

import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from circutils.running import provenance, sources
from circutils.running.jobs import Ending


def execute(
    notebook: Path,
    executed: Path,
    log: Path,
    parameters: Mapping[str, Any],
    *,
    environment: Mapping[str, str] | None = None,
    **options: Any,
) -> Ending:
    """Run it, writing what it prints to `log`. As in JupyterLab, it can import the modules that lie beside it.

    The kernel gets these additions to its `environment`, starts in `folder`, and is killed once it is no longer `wanted`.
    """
    started = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        listing = Path(scratch, "loaded.json")
        listing.touch()
        additions = {
            sources.LISTING: str(listing),
            sources.BESIDE: str(notebook.resolve().parent),
            **(environment or {}),
        }
        error = _execute(notebook, executed, log, parameters, additions, **options)
        code = sources.read_listing(listing, notebook)
    return Ending(error, time.monotonic() - started, provenance.versions(), code)


def _execute(
    notebook: Path,
    executed: Path,
    log: Path,
    parameters: Mapping[str, Any],
    environment: Mapping[str, str],
    folder: Path | None = None,
    wanted: Callable[[], bool] | None = None,
) -> str | None:
    """Why the notebook failed, or None."""
    # Nobody is watching the kernel's own bars, and what it writes to the log is UTF-8 on any system.
    quiet = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONIOENCODING": "utf-8"}
    launch = {"env": {**os.environ, **quiet, **environment}, "cwd": folder}
    command = [
        sys.executable,
        "-m",
        "ipykernel_launcher",
        "-f",
        "{connection_file}",
        f"--ext={sources.__name__}",
    ]
    with log.open("a", encoding="utf-8", errors="replace", buffering=1) as file:

        class OwnPython(AsyncKernelManager):
            """Ignores the kernel that the notebook was saved with, which may not exist here."""

            @property
            def kernel_spec(self) -> KernelSpec:
                return KernelSpec(argv=command, language="python", display_name="Python")

            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                await super().start_kernel(**options | launch | {"stdout": file, "stderr": file})
                if wanted:
                    self.watch(wanted)

            def watch(self, wanted: Callable[[], bool]) -> None:
                if self.provisioner and self.has_kernel:
                    if wanted():
                        asyncio.get_running_loop().call_later(1, self.watch, wanted)
                    else:
                        self.killing = asyncio.ensure_future(self.provisioner.kill())

        try:
            result = papermill.execute_notebook(
                str(notebook.resolve()).replace("{", "{{").replace("}", "}}"),  # papermill formats its paths
                str(executed.resolve()).replace("{", "{{").replace("}", "}}"),
                parameters=dict(parameters),
                kernel_name="python3",
                language="python",
                kernel_manager_class=OwnPython,
                progress_bar=not wanted and {"leave": False, "disable": None},
                log_output=True,
                stdout_file=file,
                stderr_file=file,
                request_save_on_cell_execute=False,
                start_timeout=300,
            )
        except papermill.PapermillExecutionError as error:
            print(error, file=file)
            return error.evalue if error.ename == "InputError" else f"{error.ename}: {error.evalue}"
        except DeadKernelError:
            print("The kernel died.", file=file)
            return "The kernel died, which most often means that memory ran out."
        except RuntimeError as error:
            print(error, file=file)
            return f"The kernel did not start: {error}"
    # papermill swallows Ctrl-C, and treats a cell that calls sys.exit(0) as the notebook's end.
    cells = [cell for cell in result.cells if cell.cell_type == "code"]
    if any(cell.metadata.papermill.status != "completed" for cell in cells):
        if any(output.get("ename") == "SystemExit" for cell in cells for output in cell.outputs):
            return "The notebook exited before its last cell."
        raise KeyboardInterrupt
    return None
