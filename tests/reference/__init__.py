"""What the tests share with the benchmarks, which reach it through the link bench/reference."""
