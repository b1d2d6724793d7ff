"""`con2em fit`: a model from all sites, and an estimate for the next. docs/fit.md is the manual."""
