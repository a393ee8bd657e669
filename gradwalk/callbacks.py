"""Callbacks for transformers' Trainer and for Lightning. Each imports its library on first use."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["LightningCallback", "TrainerCallback"]

if TYPE_CHECKING:
    from gradwalk._hosts.trainers.lightning import LightningCallback
    from gradwalk._hosts.trainers.transformers import TrainerCallback
else:

    def __getattr__(name: str) -> object:
        """Import a callback, and with it the library that it is for."""
        modules = {"LightningCallback": "lightning", "TrainerCallback": "transformers"}
        if name not in modules:
            raise AttributeError(f"module 'gradwalk.callbacks' has no attribute {name!r}")
        return getattr(importlib.import_module(f"gradwalk._hosts.trainers.{modules[name]}"), name)
