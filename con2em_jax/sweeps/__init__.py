"""Many runs from one file: the search, the jobs, and where they run. docs/sweeps.md is the manual."""
