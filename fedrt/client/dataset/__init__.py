"""A study's cohort at a site: enrollment, splits and the preprocessing cache."""
