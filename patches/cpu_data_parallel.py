"""Target: the collectives of data-parallel attention."""
