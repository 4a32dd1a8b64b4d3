"""The measurements of docs/performance.md. Run `python -m benchmarks.NAME` in the checkout, on an idle machine."""
