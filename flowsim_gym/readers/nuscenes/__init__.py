"""Reads nuScenes through its devkit: the tables, the CAN bus, and the vector or raster maps."""
