"""Run notebooks and store their outputs: `python notebooks/execute.py [notebook ...]`."""

import base64
import io
import sys
from pathlib import Path

import nbclient
import nbformat
from PIL import Image


def shrunk(picture: str) -> str:
    """A chart needs few colours, and with them takes far fewer bytes."""
    image = Image.open(io.BytesIO(base64.b64decode(picture))).convert("RGB")
    image.thumbnail((900, 900))
    # The default method spends its colours on the background, and turns thin lines grey.
    image = image.quantize(256, Image.Quantize.MAXCOVERAGE)
    image.save(file := io.BytesIO(), "PNG", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def execute(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(
        notebook, path.parent, timeout=900, record_timing=False, store_widget_state=False
    )
    setup, *cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    # Installers, warnings and progress bars describe the machine, and not the result.
    setup.outputs = []
    for cell in cells:
        cell.outputs = [
            output
            for output in cell.outputs
            if output.get("name") != "stderr" and "widget" not in str(list(output.get("data", {})))
        ]
        for data in (output.get("data", {}) for output in cell.outputs):
            if "image/png" in data:
                data["image/png"] = shrunk(data["image/png"])
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        print(Path(name).name, flush=True)
        execute(Path(name).resolve())
