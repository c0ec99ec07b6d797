"""`attune demo`: a round on simulated data, with real daemons."""
