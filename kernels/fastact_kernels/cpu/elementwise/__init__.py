"""Programs without reductions: a kernel for each, and one driver that handles every layout."""
