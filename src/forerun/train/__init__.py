"""Makes a DSpark drafter for a model, with no data set. Needs torch; `run.train` is the way in."""
