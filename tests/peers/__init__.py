"""Measures Allot beside other schedulers. docs/performance.md has the method."""
