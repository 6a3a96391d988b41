"""Measures Allot beside other schedulers. docs/contributors/performance.md has the method."""
