"""`fedrt check`: list and validate the scans in a dataset. Nothing here leaves the site."""

CHECK_PAGE_FILENAME = "check.html"
