"""Throughput benchmarks, each beside a peer in one run."""
