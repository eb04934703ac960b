"""Offline data sets: `.npz` files in and out, and HDF5 files in, as D4RL and Minari write them."""

from ._load import load
from ._save import save

__all__ = ["load", "save"]
