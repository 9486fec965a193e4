"""One module for each family, with a `JOBS` dictionary of functions that prepare a job."""
