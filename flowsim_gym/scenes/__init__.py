"""Scenes, their store on disk, and one reader per data set."""
