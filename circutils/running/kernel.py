"""Execute one notebook with papermill, in a kernel of the runner's own Python."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError


def execute(notebook: Path, executed: Path, log: Path, parameters: Mapping[str, Any]) -> str | None:
    """Run it, writing what it prints to `log`. Returns why it failed, or None."""
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    with log.open("a", encoding="utf-8", buffering=1) as file:

        class OwnPython(AsyncKernelManager):
            """Ignores the kernel that the notebook was saved with, which may not exist here."""

            @property
            def kernel_spec(self) -> KernelSpec:
                return KernelSpec(argv=command, language="python", display_name="Python")

            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                # Nobody is watching the kernel's own bars.
                quiet = os.environ | {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
                await super().start_kernel(**options | {"stdout": file, "stderr": file, "env": quiet})

        try:
            result = papermill.execute_notebook(
                str(notebook.resolve()).replace("{", "{{").replace("}", "}}"),  # papermill formats its paths
                str(executed.resolve()).replace("{", "{{").replace("}", "}}"),
                parameters=dict(parameters),
                kernel_name="python3",
                language="python",
                kernel_manager_class=OwnPython,
                progress_bar={"leave": False, "disable": None},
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
    # papermill swallows Ctrl-C, and treats a cell that calls sys.exit(0) as the notebook's end.
    cells = [cell for cell in result.cells if cell.cell_type == "code"]
    if any(cell.metadata.papermill.status != "completed" for cell in cells):
        if any(output.get("ename") == "SystemExit" for cell in cells for output in cell.outputs):
            return "The notebook exited before its last cell."
        raise KeyboardInterrupt
    return None
