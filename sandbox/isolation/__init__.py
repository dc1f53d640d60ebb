"""Mount plans, lanes, backends, the runner and the proxy."""
