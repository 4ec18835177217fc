"""Checks on the files that a command will write, made before its work and not after."""

from __future__ import annotations

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase


def check_new_file(path: Path) -> None:
    if path.exists():
        raise ValueError(f"{path} exists already: choose another name, or remove it")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")


def check_new_picture(path: Path) -> None:
    check_new_file(path)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot tell the picture format of {path}: end its name in .png, .svg or .pdf")
