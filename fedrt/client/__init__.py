"""A hospital: it holds the patients, trains, scores, and decides what leaves."""
