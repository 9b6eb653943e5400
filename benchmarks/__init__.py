"""Speed and memory, as ratios within one run. From the checkout: python -m benchmarks.NAME"""
