"""From a suite to its runs: planning, the driver, and where each run stands."""
