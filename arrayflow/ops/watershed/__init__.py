"""Watersheds, as labellings whose pieces are basins."""
