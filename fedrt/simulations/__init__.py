"""A study on one workstation, and hospitals to try it on."""
