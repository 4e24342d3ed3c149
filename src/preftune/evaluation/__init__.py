"""Whether it worked: held-out comparison, generations, health checks, the verdict and the report."""
