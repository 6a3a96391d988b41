//! Allot, a cluster manager: the command line and both daemons.
