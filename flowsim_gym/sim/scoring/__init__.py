"""NAVSIM's open-loop scores: PDMS as in its v1.1, and EPDMS as in its v2.2."""
