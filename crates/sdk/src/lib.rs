//! Write schedulers and operator tools for an Allot cluster.
