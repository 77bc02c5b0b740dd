"""Bytes by key, with versions and conditional writes."""

from arrayflow.stores.base import ABSENT, NOTHING, Buffer, Entry, Store, Version
from arrayflow.stores.urls import Location, open_store

__all__ = ["ABSENT", "NOTHING", "Buffer", "Entry", "Location", "Store", "Version", "open_store"]
