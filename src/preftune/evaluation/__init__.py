"""Whether it worked: held-out comparison, health checks, the verdict and the report."""
