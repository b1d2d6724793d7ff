"""Fetching the benchmarks, and putting them in DomainBed's layout."""
